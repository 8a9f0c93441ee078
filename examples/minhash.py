"""Drop near-duplicate documents (JSON Lines: id, text), keeping the one with the lowest id.

    mr run examples/minhash.py corpus.jsonl.zst -o unique.jsonl.zst

Two documents count as alike if one band of their MinHash signatures is equal. With 16 bands of 8,
that is nearly certain when 90% of their three-word runs are shared, and 1 in 1,000 at 30%.
"""

import zlib

import numpy as np

import mapmill as mr

BANDS, ROWS = 16, 8
FACTORS, OFFSETS = np.random.default_rng(1).integers(2**64, size=(2, BANDS * ROWS, 1), dtype="u8")


def bands(source, document):
    words = document["text"].lower().split()
    runs = {" ".join(words[at : at + 3]) for at in range(max(len(words) - 2, 1))}
    hashes = np.array([zlib.crc32(run.encode()) for run in runs], "u8")
    signature = ((FACTORS | 1) * hashes + OFFSETS).min(axis=1)
    for number, band in enumerate(signature.reshape(BANDS, ROWS)):
        yield (number, band.tobytes()), document["id"]


def all_but_lowest(band, ids):
    next(ids)
    for later in ids:
        yield later, None


def by_id(source, document):
    yield document["id"], document


def unless_duplicate(id, items):
    first = next(items)
    if first is None:
        mr.increment("dropped")
    else:
        yield None, first
        yield from ((None, document) for document in items)


job = mr.Job(
    mr.Step(bands, reducer=all_but_lowest, sort_values=True, name="duplicates"),
    mr.Step(by_id, input="input", name="documents"),
    mr.Step(reducer=unless_duplicate, input=["duplicates", "documents"]),
)
