"""Unchanged mrjob classes, and awk as Hadoop Streaming commands."""

from benchmarks.datasets import Dataset
from benchmarks.engines import MAPMILL, MRJOB, PIPELINE, STREAMING
from benchmarks.model import Case, Contender, Figure, Group, time_ratio

TEXT = Dataset("corpus")
MRJOBS = {"mrjob-wordcount": "mrjob_wordcount", "mrjob-two-steps": "mrjob_two_steps"}
CASES = [
    *(
        Case(
            name,
            [
                Contender("mapmill", MAPMILL, job, TEXT),
                Contender("mrjob", MRJOB, job, TEXT, once=True),
            ],
        )
        for name, job in MRJOBS.items()
    ),
    Case(
        "awk",
        [
            Contender("mapmill", STREAMING, "awk", TEXT),
            Contender("pipeline", PIPELINE, "awk", TEXT),
        ],
    ),
]
FIGURES = [
    *(
        Figure(f"{name}: mrjob / mapmill", time_ratio(name, "mrjob", "mapmill"), 10)
        for name in MRJOBS
    ),
    Figure("awk: pipeline / mapmill", time_ratio("awk", "pipeline", "mapmill"), 1.5),
]
GROUP = Group("adapters", CASES, FIGURES)
