"""Data sets of English-like text. Sizes are those at scale 1."""

import gzip
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from benchmarks.generators.columns import as_bytes, chunks, scaled, write
from benchmarks.generators.english import English

ARCHIVE_WORDS = 62_000_000
DOCUMENT_WORDS = 50
NOTE_BYTES = 1000
# A model's tokenizer would cut a made-up word into several tokens.
REAL_WORDS = """
the a of in on with for and not very old new small large red cold fast late cat dog river city
train price market music garden letter doctor school winter bread window runs sells finds opens
waits reads
"""


def books(folder: Path, rng: Generator, scale: float) -> None:
    """3 MB in 8 files."""
    english = English(rng)
    for number in range(8):
        write(folder / f"book-{number}.txt", english.prose(scaled(60_000, scale)))


def corpus(folder: Path, rng: Generator, scale: float) -> None:
    """270 MB: 43 M words, 0.7 M of them distinct."""
    write(folder / "corpus.txt", English(rng).prose(scaled(43_000_000, scale)))


def documents(folder: Path, rng: Generator, scale: float) -> None:
    """80 MB of `id<TAB>text` lines."""
    english = English(rng)

    def lines(ids: np.ndarray) -> bytes:
        offsets = np.cumsum([0, *rng.integers(10, 2 * DOCUMENT_WORDS - 9, len(ids))])
        texts = pa.ListArray.from_arrays(offsets, english.words(offsets[-1]))
        return as_bytes(ids, "\t", pc.binary_join(texts, " "), "\n")

    write(folder / "documents.txt", map(lines, chunks(scaled(250_000, scale))))


def short_texts(folder: Path, rng: Generator, scale: float) -> None:
    """20,000 JSON lines, each with an ID and four to ten words."""
    ids = np.arange(scaled(20_000, scale))
    offsets = np.cumsum([0, *rng.integers(4, 11, len(ids))])
    words = pa.ListArray.from_arrays(offsets, pa.array(rng.choice(REAL_WORDS.split(), offsets[-1])))
    lines = as_bytes('{"id":', ids, ',"text":"', pc.binary_join(words, " "), '"}\n')
    write(folder / "texts.jsonl", [lines])


def archive(folder: Path, rng: Generator, scale: float) -> None:
    """The text of `archive_gzip`, uncompressed."""
    write(folder / "archive.txt", English(rng).prose(scaled(ARCHIVE_WORDS, scale)))


def archive_gzip(folder: Path, rng: Generator, scale: float) -> None:
    """One gzip file of one member, 200 MB once compressed."""
    with gzip.GzipFile(folder / "archive.txt.gz", "wb", compresslevel=1, mtime=0) as file:
        file.writelines(English(rng).prose(scaled(ARCHIVE_WORDS, scale)))


def notes(folder: Path, rng: Generator, scale: float) -> None:
    """20,000 files of 1 KB."""
    for number, note in enumerate(_notes(rng, scale)):
        (folder / f"note-{number:06}.txt").write_bytes(note)


def notes_joined(folder: Path, rng: Generator, scale: float) -> None:
    """The bytes of `notes` in one file."""
    write(folder / "notes.txt", _notes(rng, scale))


def _notes(rng: Generator, scale: float) -> Iterator[bytes]:
    count = scaled(20_000, scale)
    # With its space a word takes over six bytes on average, so this is text to spare.
    text = b"".join(English(rng).prose((count + 1) * NOTE_BYTES // 5))
    start = 0
    for number in range(1, count + 1):
        end = text.index(b"\n", number * NOTE_BYTES) + 1
        yield text[start:end]
        start = end
