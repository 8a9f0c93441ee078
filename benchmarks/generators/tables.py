"""The links of `edges` in every input format, and a folder of logs."""

import bz2
import gzip
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.random import Generator

from benchmarks.generators.columns import as_bytes
from benchmarks.generators.records import clicks, edges

PACKERS = {
    "gz": lambda data: gzip.compress(data, 1),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=1),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
ENDINGS = ("jsonl", "csv", "parquet", *PACKERS)
LOG_FILES = 100


def edges_as(ending: str, folder: Path, rng: Generator, scale: float) -> None:
    edges(folder, rng, scale)
    text, path = folder / "edges.txt", folder / f"edges.{ending}"
    names, tabs = pa.csv.ReadOptions(column_names=["a", "b"]), pa.csv.ParseOptions(delimiter="\t")
    table = pa.csv.read_csv(text, names, tabs).combine_chunks()
    if ending in PACKERS:
        path.write_bytes(PACKERS[ending](text.read_bytes()))
    elif ending == "jsonl":
        a, b = (column.chunk(0) for column in table.columns)
        path.write_bytes(as_bytes('{"a": ', a, ', "b": ', b, "}\n"))
    elif ending == "csv":
        pa.csv.write_csv(table, path)
    else:
        pa.parquet.write_table(table, path, row_group_size=100_000)
    text.unlink()


def daily_logs(folder: Path, rng: Generator, scale: float) -> None:
    """100 files of 100,000 JSON lines, 0.9 GB in all."""
    for day in range(LOG_FILES):
        clicks(folder, rng, scale / 40)
        (folder / "clicks.jsonl").rename(folder / f"day-{day:03}.log")
