"""A corpus in gzip JSON Lines, web logs, a wide Parquet table and a CSV file, at scale 1."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet
from numpy.random import Generator

from benchmarks.generators.columns import (
    as_bytes,
    chunks,
    joined,
    padded,
    random_strings,
    scaled,
    skewed,
    write,
)
from benchmarks.generators.english import English

FILES = 8
YEAR_BEGINS_S, YEAR_S = 1_767_225_600, 365 * 86_400
AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 Chrome/140.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 18_6 like Mac OS X) AppleWebKit/605.1.15 Mobile/15E148",
    "Mozilla/5.0 (X11; Linux x86_64; rv:142.0) Gecko/20100101 Firefox/142.0",
)


def _one_of(rng: Generator, count: int, *choices: str) -> pa.Array:
    return pa.array(choices).take(rng.integers(len(choices), size=count))


def _times(rng: Generator, count: int, start_s: int, span_s: int) -> pa.Array:
    return pa.array(np.sort(rng.integers(start_s, start_s + span_s, count)), pa.timestamp("s"))


def web_corpus(folder: Path, rng: Generator, scale: float) -> None:
    """160,000 documents of about 2 KB, 330 MB unpacked. A fifth repeat another's text."""
    english, count = English(rng), scaled(20_000, scale)
    texts: list[str] = []
    for number in range(FILES):
        offsets = np.cumsum([0, *rng.integers(45, 570, count)])
        words = pa.ListArray.from_arrays(offsets, english.words(offsets[-1]))
        with gzip.open(folder / f"corpus-{number}.jsonl.gz", "wt", 6, "utf-8") as file:
            for text in pc.binary_join(words, " ").to_pylist():
                repeats = texts and rng.random() < 0.2
                texts.append(texts[rng.integers(len(texts))] if repeats else text)
                doc = {
                    "id": f"doc-{len(texts):08}",
                    "url": f"https://site-{rng.integers(5000)}.example/{rng.integers(10**9)}",
                    "text": texts[-1],
                    "meta": {"language": "en", "score": round(rng.random(), 3), "tags": ["web"]},
                }
                print(json.dumps(doc, ensure_ascii=False), file=file)


def web_logs(folder: Path, rng: Generator, scale: float) -> None:
    """2.4 M lines in the combined log format, a day in each file."""
    count, pages = scaled(300_000, scale), skewed(rng, 5000)
    for day in range(FILES):
        times = _times(rng, count, YEAR_BEGINS_S + 86_400 * day, 86_400)
        lines = as_bytes(
            joined("192.0.2.", rng.integers(256, size=count), " - - ["),
            pc.strftime(times, "%d/%b/%Y:%H:%M:%S +0000"),
            joined('] "', _one_of(rng, count, "GET", "GET", "POST"), " /page/", pages(count)),
            joined(_one_of(rng, count, "", "", "?ref=mail"), ' HTTP/1.1" '),
            joined(_one_of(rng, count, "200", "200", "304", "404"), " "),
            joined(rng.integers(200, 90_000, count), ' "https://shop.example/page/', pages(count)),
            joined('" "', _one_of(rng, count, *AGENTS), '"\n'),
        )
        (folder / f"access-{day}.log.gz").write_bytes(gzip.compress(lines, 6))


def orders(folder: Path, rng: Generator, scale: float) -> None:
    """2 M rows of 24 columns, for 200,000 customers."""
    count = scaled(250_000, scale)
    for number in range(FILES):
        placed = _times(rng, count, YEAR_BEGINS_S + number * YEAR_S // FILES, YEAR_S // FILES)
        columns = {
            "order": np.arange(count) + number * count,
            "customer": rng.integers(scaled(200_000, scale), size=count),
            "placed": placed.cast(pa.timestamp("us")),
            "cents": rng.integers(100, 50_000, count),
            **{f"count_{at}": rng.integers(10 ** (at + 1), size=count) for at in range(7)},
            **{f"measure_{at}": rng.random(count).round(at + 1) for at in range(7)},
            **{f"code_{at}": random_strings(rng, count, 2 * at + 1) for at in range(6)},
        }
        pa.parquet.write_table(pa.table(columns), folder / f"orders-{number}.parquet")


def sales(folder: Path, rng: Generator, scale: float) -> None:
    """2.5 M rows of 12 columns in one file of 167 MB. The product's name is quoted."""

    def lines(rows: np.ndarray) -> bytes:
        count = len(rows)
        fields = (
            rows,
            pc.strftime(_times(rng, count, YEAR_BEGINS_S, YEAR_S), "%Y-%m-%d"),
            joined("S", padded(rng.integers(400, size=count), 3)),
            _one_of(rng, count, "N", "E", "S", "W"),
            rng.integers(100_000, size=count),
            joined('"', _one_of(rng, count, "Tea", "Jam", "Rice"), ", ", rows % 900, ' g"'),
            rng.integers(1, 10, count),
            joined(rng.integers(1, 90, count), ".", padded(rng.integers(100, size=count), 2)),
            _one_of(rng, count, "0", "0", "5", "20"),
            _one_of(rng, count, "card", "cash"),
            rng.integers(20, size=count),
            _one_of(rng, count, "Y", "N"),
        )
        return as_bytes(*[part for field in fields for part in (",", field)][1:], "\n")

    header = b"id,date,store,region,item,product,quantity,price,discount,paid,till,member\n"
    write(folder / "sales.csv", [header, *map(lines, chunks(scaled(2_500_000, scale)))])


def converted(
    generate: Callable[[Path, Generator, float], None],
    format: str,
    folder: Path,
    rng: Generator,
    scale: float,
) -> None:
    """The gzip files of another generator, compressed with zstd or as Parquet."""
    generate(folder, rng, scale)
    for path in list(folder.iterdir()):
        if format == "zstd":
            data = gzip.decompress(path.read_bytes())
            path.with_suffix(".zst").write_bytes(pa.compress(data, "zstd", asbytes=True))
        else:
            pa.parquet.write_table(pa.json.read_json(path), path.with_suffix(".parquet"))
        path.unlink()
