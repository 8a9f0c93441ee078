"""Five jobs on gzip JSON Lines, logs, Parquet and CSV, beside what else users would write."""

import gzip
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmarks.datasets import Dataset
from benchmarks.engines import DATATROVE, MAPMILL, POLARS, TUNED
from benchmarks.model import Case, Contender, Figure, Group, Results, time_ratio


def documents(output: Path) -> Iterator[bytes]:
    for path in output.glob("part-*"):
        with gzip.open(path) as lines:
            yield from (json.dumps(json.loads(line), sort_keys=True).encode() for line in lines)


def rows(output: Path) -> Iterator[bytes]:
    import pyarrow.parquet as pq

    for path in output.glob("part-*"):
        yield from (repr(row).encode() for row in pq.ParquetFile(path).read().to_pylist())


def _case(
    job: str, generator: str, *options: str, read: Callable[[Path], Iterable[bytes]] | None = None
) -> Case:
    dataset = Dataset(generator)
    peers = (TUNED, POLARS, DATATROVE) if job == "clean" else (TUNED, POLARS)
    ours = Contender("mapmill", MAPMILL, job, dataset, options, read=read)
    return Case(job, [ours, *(Contender(p.name, p, job, dataset, read=read) for p in peers)])


_GZIP_JSON = ("--output-format", "jsonl", "--compress", "gzip")
CASES = (
    _case("clean", "web-corpus", *_GZIP_JSON, read=documents),
    _case("dedup", "web-corpus", *_GZIP_JSON, read=documents),
    _case("weblog", "web-logs"),
    _case("orders", "orders", "--output-format", "parquet", read=rows),
    _case("sales", "sales"),
)


def _speedup(peers: tuple[str, ...], *cases: Case) -> Callable[[Results], float]:
    """Over the fastest of these peers, as a geometric mean of the cases."""
    return lambda results: geometric_mean(
        min(time_ratio(case.name, peer, "mapmill")(results) for peer in peers) for case in cases
    )


_BOTH = (TUNED.name, POLARS.name)
GROUP = Group(
    "everyday",
    CASES,
    [
        *(Figure(f"{c.name}: best peer / mapmill", _speedup(_BOTH, c), 0.8) for c in CASES),
        Figure("geometric mean: best peer / mapmill", _speedup(_BOTH, *CASES), at_least=1),
        Figure("geometric mean: polars / mapmill", _speedup((POLARS.name,), *CASES)),
        Figure("clean: datatrove / mapmill", time_ratio("clean", "datatrove", "mapmill"), 2),
    ],
)
