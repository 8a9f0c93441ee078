"""The benchmark's groups. To add one, write a module that defines `GROUP` and list it here."""

import os

from benchmarks.cases import cluster, headline, memory, on_ray, pipelines

GROUPS = (headline.GROUP, memory.GROUP, pipelines.GROUP, cluster.GROUP)
if "RAY_ADDRESS" in os.environ:
    GROUPS += (on_ray.GROUP,)
