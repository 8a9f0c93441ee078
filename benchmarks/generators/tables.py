"""The same rows in several input formats, and a folder of logs."""

import bz2
import gzip
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
from numpy.random import Generator

from benchmarks.generators.columns import as_bytes, scaled
from benchmarks.generators.records import clicks, edges

PACKERS = {
    "gz": lambda data: gzip.compress(data, 1),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=1),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
ENDINGS = ("jsonl", "csv", "parquet", *PACKERS)
LOG_FILES = 100
VISITS_FORMS = ("jsonl.gz", "json.gz", "array.json", "parquet", "hive", "arrow", "feather")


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


def visits(form: str, folder: Path, rng: Generator, scale: float) -> None:
    """2 M rows, 120 MB as JSON: one file named `visits.FORM`, or Parquet in a folder per shop."""
    count = scaled(2_000_000, scale)
    shop, user, cents = (rng.integers(limit, size=count) for limit in (20, 10**9, 50_000))
    path, table = folder / f"visits.{form}", pa.table({"shop": shop, "user": user, "cents": cents})
    table = table.set_column(0, "shop", table["shop"].cast(pa.string()))
    if form == "hive":
        pa.parquet.write_to_dataset(table, folder, ["shop"])
    elif form in ("arrow", "feather"):
        pa.feather.write_feather(table, path, "lz4" if form == "feather" else "uncompressed")
    elif form == "parquet":
        pa.parquet.write_table(table, path, row_group_size=100_000)
    else:
        text = as_bytes('{"shop": "', shop, '", "user": ', user, ', "cents": ', cents, "}\n")
        if form == "array.json":
            text = b"[%b]" % bytes(text).rstrip().replace(b"\n", b",")
        path.write_bytes(PACKERS["gz"](text) if form.endswith(".gz") else text)
