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

_MODULES = (headline, everyday, memory, pipelines, cluster, adapters, incremental, width)
_MODULES += (everyday_forms, tables)
_MODULES += (slow_flight, slow_maps, slow_reduces, slow_sampler, slow_model, slow_progress)
GROUPS = tuple(module.GROUP for module in _MODULES)
if "RAY_ADDRESS" in os.environ:
    GROUPS += (on_ray.GROUP,)
