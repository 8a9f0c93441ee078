"""Arrow files as input, and a DataFrame in and out, each beside Parquet."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.engines import FRAMES, MAPMILL
from benchmarks.model import Case, Contender, Figure, time_ratio

# 5 M rows.
_SCALE = 2.5


def _totals(output: Path) -> Iterator[bytes]:
    import pandas as pd

    from benchmarks.peers.frames import totals

    yield totals(pd.read_parquet(output))


_FORMS = ("parquet", "arrow", "feather")
_PARQUET = Contender(
    "parquet",
    MAPMILL,
    "visit_rows",
    Dataset("visits-parquet", _SCALE),
    ["--output-format", "parquet"],
    read=_totals,
)
_DATAFRAME = Contender("dataframe", FRAMES, "visit_rows", Dataset("visits-arrow", _SCALE))
CASES = [
    Case("arrow-in", [Contender(f, MAPMILL, "visits", Dataset(f"visits-{f}")) for f in _FORMS]),
    Case("dataframe", [_PARQUET, _DATAFRAME]),
]
_RATIO = time_ratio("dataframe", "dataframe", "parquet")
FIGURES = [Figure("5 M rows in and out: DataFrame / Parquet", _RATIO, at_most=1.3)]
