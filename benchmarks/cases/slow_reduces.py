"""How busy 16 workers are with a sleeping reducer, when the input gives only one partition."""

from benchmarks.cases.slow_maps import URLS, busy_figures
from benchmarks.engines import BUSY
from benchmarks.model import Case, Contender, Group

# Either job's calls sleep this long in all.
SLEPT_S = 96


def _case(name: str, job: str, file: str, keys: int) -> Case:
    ours = Contender("mapmill", BUSY, job, URLS, [file], once=True)
    return Case(name, [ours], expected=lambda _: [b"%d\t1\n" % key for key in range(keys)])


CASES = [
    _case("slow-reduce-400-keys", "sleeping_reducer", "urls.txt", 400),
    _case("slow-reduce-expanded", "sleeping_reducer:expanded", "one.txt", 8000),
]
GROUP = Group("slow-reduces", CASES, [f for case in CASES for f in busy_figures(case, SLEPT_S)])
