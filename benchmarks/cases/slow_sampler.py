"""What it costs to sample the workers' stacks."""

from benchmarks.datasets import Dataset
from benchmarks.engines import MAPMILL
from benchmarks.model import Case, Contender, Figure, Group, time_ratio

CASE = Case(
    "sampling",
    [
        Contender("without", MAPMILL, "wordcount_unsampled", Dataset("corpus")),
        Contender("with", MAPMILL, "wordcount", Dataset("corpus")),
    ],
)
COST = time_ratio("sampling", "with", "without")
GROUP = Group(
    "slow-sampler", [CASE], [Figure("word count: sampled / not sampled", COST, at_most=1.02)]
)
