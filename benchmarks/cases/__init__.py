"""The benchmark's groups. To add one, write a module that defines `GROUP` and list it here."""

from benchmarks.cases import cluster, headline, memory, pipelines

GROUPS = (headline.GROUP, memory.GROUP, pipelines.GROUP, cluster.GROUP)
