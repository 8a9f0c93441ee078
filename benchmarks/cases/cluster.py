"""What the network path costs on one machine, and what losing a worker does."""

from dataclasses import replace

from benchmarks.cases.headline import LARGE
from benchmarks.engines import CLUSTER
from benchmarks.model import Case, Figure, Group, time_ratio


def _beside_local(case: Case) -> Case:
    local = case.contenders[0]
    contenders = [local, replace(local, label="cluster", engine=CLUSTER)]
    if case.name == "wordcount":
        contenders.append(replace(local, label="one killed", engine=CLUSTER, options=["--kill"]))
    return replace(case, name=f"cluster-{case.name}", contenders=contenders)


CASES = [_beside_local(case) for case in LARGE]
FIGURES = [
    *(
        Figure(
            f"{case.name}: cluster / mapmill",
            time_ratio(case.name, "cluster", "mapmill"),
            at_most=1.3,
        )
        for case in CASES
    ),
    Figure(
        "cluster-wordcount: one killed / cluster",
        time_ratio(CASES[0].name, "one killed", "cluster"),
    ),
]
GROUP = Group("cluster", CASES, FIGURES)
