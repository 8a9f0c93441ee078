"""The readers and writers of tables, each beside the plainest way to get the same answer."""

from benchmarks.cases import parts
from benchmarks.datasets import Dataset
from benchmarks.engines import MAPMILL
from benchmarks.model import Case, Contender, Group


def _visits(form: str) -> Contender:
    return Contender(form, MAPMILL, "visits", Dataset(f"visits-{form}"))


_FUNCTION = Contender("function", MAPMILL, "visits_function", Dataset("visits-jsonl.gz"))
CASES = [
    Case("json-in", [*map(_visits, ("jsonl.gz", "json.gz", "array.json")), _FUNCTION]),
    Case("partitions-in", [_visits("parquet"), _visits("hive")]),
]
GROUP = Group("tables", [*CASES, *parts.CASES], [])
