"""Polars' own readers, grouping and writers, around the job's Python functions.

The functions run over `to_list()`, which is faster than `map_elements`.
"""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import polars as pl

from benchmarks.peers.files import input_files, write_pairs


def write_docs(docs: pl.DataFrame, output: Path) -> None:
    output.mkdir()
    docs.write_ndjson(output / "part-0.jsonl.gz", compression="gzip", compression_level=2)


def write_totals(rows: pl.DataFrame, output: Path) -> None:
    """By the first two columns, of the third."""
    totals = rows.group_by(rows.columns[:2]).sum()
    write_pairs(((f'["{a}","{b}"]', total) for a, b, total in totals.iter_rows()), output)


def clean(job: ModuleType, paths: list[Path], output: Path) -> None:
    docs = pl.read_ndjson(paths)
    words = pl.Series(list(map(job.word_count, docs["text"].to_list())))
    write_docs(docs.with_columns(words=words).filter(pl.col("words") > 0), output)


def dedup(job: ModuleType, paths: list[Path], output: Path) -> None:
    docs = pl.read_ndjson(paths)
    docs = docs.with_columns(key=pl.Series(list(map(job.fingerprint, docs["text"].to_list()))))
    write_docs(docs.sort("id").unique("key", keep="first").drop("key"), output)


def weblog(job: ModuleType, paths: list[Path], output: Path) -> None:
    lines = pl.scan_csv(paths, has_header=False, separator="\0", quote_char=None).collect()
    found = [each.groups() for each in map(job.REQUEST.match, lines.to_series().to_list()) if each]
    rows = pl.DataFrame({str(at): [groups[at] for groups in found] for at in range(3)})
    write_totals(rows.cast({"2": pl.Int64}), output)


def orders(job: ModuleType, paths: list[Path], output: Path) -> None:
    rows = pl.read_parquet(paths, columns=["customer", "placed", "cents"]).sort("customer")
    runs = rows["customer"].rle().struct.unnest()
    # Through numpy, times become Python's several times as fast as by `to_list`.
    placed = list(zip(rows["placed"].to_numpy().tolist(), rows["cents"].to_list(), strict=True))
    profiles, start = [], 0
    for count, customer in runs.iter_rows():
        profiles.append(job.profile(customer, placed[start : start + count]))
        start += count
    output.mkdir()
    pl.DataFrame(profiles).write_parquet(output / "part-0.parquet")


def sales(job: ModuleType, paths: list[Path], output: Path) -> None:
    fields = ["quantity", "price", "discount"]
    rows = pl.read_csv(paths[0], columns=["store", "date", *fields], infer_schema=False)
    cents = pl.Series(list(map(job.revenue_cents, *(rows[name].to_list() for name in fields))))
    write_totals(rows.select("store", pl.col("date").str.head(7), cents=cents), output)


if __name__ == "__main__":
    name, folder, output = sys.argv[1:]
    job = import_module(f"benchmarks.jobs.{name}")
    globals()[name](job, input_files(Path(folder)), Path(output))
