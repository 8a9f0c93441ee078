"""The benchmark's groups. To add one, write a module that defines `GROUP` and list it here."""

import os

from benchmarks.cases import (
    adapters,
    cluster,
    everyday,
    everyday_forms,
    headline,
    incremental,
    memory,
    on_ray,
    pipelines,
    slow_flight,
    slow_maps,
    slow_model,
    slow_progress,
    slow_reduces,
    slow_sampler,
    tables,
    width,
)

GROUPS = (headline.GROUP, everyday.GROUP, memory.GROUP, pipelines.GROUP, cluster.GROUP)
GROUPS += (adapters.GROUP, incremental.GROUP, width.GROUP, everyday_forms.GROUP, tables.GROUP)
GROUPS += (
    slow_flight.GROUP,
    slow_maps.GROUP,
    slow_reduces.GROUP,
)
GROUPS += (slow_sampler.GROUP,)
GROUPS += (slow_model.GROUP, slow_progress.GROUP)
if "RAY_ADDRESS" in os.environ:
    GROUPS += (on_ray.GROUP,)
