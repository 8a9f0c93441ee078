"""One JSON array, parts of a given size and Hive folders, each beside a plainer way to write."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.engines import ARROW_HIVE, MAPMILL, Engine
from benchmarks.model import Case, Contender

_SALES = Dataset("sales")
_PARQUET = ("--output-format", "parquet")


def _json_rows(name: str, output: Path) -> Iterator[bytes]:
    with (output / name).open() as file:
        rows = json.load(file) if name.endswith(".json") else map(json.loads, file)
        yield from (repr(row).encode() for row in rows)


def _parquet_rows(output: Path) -> Iterator[bytes]:
    import pyarrow.dataset as ds

    for batch in ds.dataset(output, partitioning="hive").to_batches():
        yield from (repr(row).encode() for row in batch.to_pylist())


def _one_file(name: str) -> Contender:
    engine = replace(
        MAPMILL, command=lambda job, source, output: MAPMILL.command(job, source, output / name)
    )
    return Contender(name, engine, "copy_rows", _SALES, read=partial(_json_rows, name))


def _parquet(label: str, engine: Engine, job: str, *options: str) -> Contender:
    return Contender(label, engine, job, _SALES, options, read=_parquet_rows)


CASES = [
    Case("json-out", [_one_file("rows.json"), _one_file("rows.jsonl")]),
    Case(
        "part-size",
        [
            _parquet("1 MB", MAPMILL, "copy_rows", *_PARQUET, "--part-size", "1MB"),
            _parquet("by task", MAPMILL, "copy_rows", *_PARQUET),
        ],
    ),
    Case(
        "partitions-out",
        [
            _parquet("mapmill", MAPMILL, "by_region", *_PARQUET),
            _parquet("arrow", ARROW_HIVE, "by_region"),
        ],
        sample_memory=True,
    ),
]
