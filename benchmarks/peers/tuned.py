"""The fastest script that a user would write for each everyday job: a process pool over the files,
all in memory, with orjson, ISA-L and only the columns that the job needs."""

import csv
import io
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import orjson
from isal import igzip

from benchmarks.peers.files import input_files, summed, write_pairs

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
job: Any = None


def in_parallel(function: Any, items: Iterable[Any]) -> list[Any]:
    with get_context("fork").Pool(CORES) as pool:
        return pool.map(function, items, chunksize=1)


def lines_of(path: Path) -> list[bytes]:
    return igzip.decompress(path.read_bytes()).splitlines()


def write_lines(output: Path, source: Path, lines: list[bytes]) -> None:
    (output / f"part-{source.name}").write_bytes(igzip.compress(b"\n".join([*lines, b""]), 2))


def clean_file(output: Path, path: Path) -> None:
    docs = map(orjson.loads, lines_of(path))
    write_lines(
        output, path, [orjson.dumps(kept) for doc in docs for _, kept in job.mapper("", doc)]
    )


def clean(paths: list[Path], output: Path) -> None:
    output.mkdir()
    in_parallel(partial(clean_file, output), paths)


def fingerprints(path: Path) -> list[tuple[str, str]]:
    return [(job.fingerprint(doc["text"]), doc["id"]) for doc in map(orjson.loads, lines_of(path))]


def copy_rows(output: Path, wanted: tuple[Path, list[int]]) -> None:
    path, rows = wanted
    write_lines(output, path, list(map(lines_of(path).__getitem__, rows)))


def dedup(paths: list[Path], output: Path) -> None:
    """Two passes, so that no document moves between processes."""
    output.mkdir()
    lowest: dict[str, tuple[str, int, int]] = {}
    for file, found in enumerate(in_parallel(fingerprints, paths)):
        for row, (key, id) in enumerate(found):
            if key not in lowest or id < lowest[key][0]:
                lowest[key] = id, file, row
    rows: list[list[int]] = [[] for _ in paths]
    for _, file, row in lowest.values():
        rows[file].append(row)
    in_parallel(partial(copy_rows, output), zip(paths, rows, strict=True))


def write_totals(totals: list[dict[Any, int]], output: Path) -> None:
    merged = summed(pair for some in totals for pair in some.items())
    write_pairs(((orjson.dumps(key).decode(), total) for key, total in merged.items()), output)


def log_totals(path: Path) -> dict[Any, int]:
    totals, match = defaultdict(int), job.REQUEST.match
    for line in igzip.decompress(path.read_bytes()).decode().splitlines():
        if found := match(line):
            day, page, size = found.groups()
            totals[day, page] += int(size)
    return totals


def weblog(paths: list[Path], output: Path) -> None:
    write_totals(in_parallel(log_totals, paths), output)


def profiles(paths: list[Path], output: Path, share: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    by_customer = defaultdict(list)
    for path in paths:
        table = pq.ParquetFile(path).read(["customer", "placed", "cents"], use_threads=False)
        columns = [column.to_numpy() for column in table.columns]
        ours = columns[0] % CORES == share
        customers, times, cents = (column[ours].tolist() for column in columns)
        for customer, order in zip(customers, zip(times, cents, strict=True), strict=True):
            by_customer[customer].append(order)
    rows = [job.profile(customer, orders) for customer, orders in by_customer.items()]
    pq.write_table(pa.Table.from_pylist(rows), output / f"part-{share}.parquet")


def orders(paths: list[Path], output: Path) -> None:
    output.mkdir()
    in_parallel(partial(profiles, paths, output), range(CORES))


def sales_totals(path: Path, share: int) -> dict[Any, int]:
    """One range of the file. That is safe only since no quoted field holds a line break."""
    size, totals = path.stat().st_size, defaultdict(int)
    with path.open("rb") as file:
        file.seek(size * share // CORES)
        file.readline()
        data = file.read(size * (share + 1) // CORES - file.tell()) + file.readline()
    for row in csv.reader(io.StringIO(data.decode(), newline="")):
        totals[row[2], row[1][:7]] += job.revenue_cents(row[6], row[7], row[8])
    return totals


def sales(paths: list[Path], output: Path) -> None:
    write_totals(in_parallel(partial(sales_totals, paths[0]), range(CORES)), output)


class WithoutPandas:
    """Arrow would spend half a second on importing it, which this script's user need not have."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ImportError(name)


if __name__ == "__main__":
    sys.meta_path.insert(0, WithoutPandas())
    name, folder, output = sys.argv[1:]
    job = import_module(f"benchmarks.jobs.{name}")
    globals()[name](input_files(Path(folder)), Path(output))
