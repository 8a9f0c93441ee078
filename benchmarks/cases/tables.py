"""The readers and writers of tables, each beside the plainest way to get the same answer."""

from benchmarks.cases import frames, parts
from benchmarks.cases.everyday import rows
from benchmarks.datasets import Dataset
from benchmarks.engines import MAPMILL, OVER_HTTP
from benchmarks.model import Case, Contender, Group


def _visits(form: str) -> Contender:
    return Contender(form, MAPMILL, "visits", Dataset(f"visits-{form}"))


def _over_http(form: str) -> Case:
    served = Contender("http", OVER_HTTP, "visits", Dataset(f"visits-{form}"))
    return Case(f"http-{form}", [_visits(form), served], sample_memory=True)


def _orders(form: str) -> Contender:
    options = ("--output-format", "parquet")
    return Contender(form, MAPMILL, f"orders_{form}", Dataset("orders"), options, read=rows)


_FUNCTION = Contender("function", MAPMILL, "visits_function", Dataset("visits-jsonl.gz"))
CASES = [
    Case("types-out", [_orders("declared"), _orders("named")], sample_memory=True),
    Case("json-in", [*map(_visits, ("jsonl.gz", "json.gz", "array.json")), _FUNCTION]),
    *map(_over_http, ("jsonl.gz", "parquet")),
    Case("partitions-in", [_visits("parquet"), _visits("hive")]),
]
GROUP = Group("tables", [*CASES, *parts.CASES, *frames.CASES], frames.FIGURES)
