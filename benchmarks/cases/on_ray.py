"""Against Ray Data on one cluster. `python -m benchmarks.on_ray` starts that and runs these."""

from dataclasses import replace

from benchmarks.cases.headline import LARGE
from benchmarks.engines import RAY_DATA
from benchmarks.model import Figure, Group, time_ratio

CASES = [
    replace(
        case,
        name=f"ray-{case.name}",
        contenders=[
            replace(case.contenders[0], options=["--on", "ray"]),
            replace(case.contenders[0], label="ray-data", engine=RAY_DATA),
        ],
    )
    for case in LARGE
    if case.name in ("wordcount", "sort")
]
FIGURES = [
    Figure(f"{case.name}: ray-data / mapmill", time_ratio(case.name, "ray-data", "mapmill"), 3)
    for case in CASES
]
GROUP = Group("ray", CASES, FIGURES)
