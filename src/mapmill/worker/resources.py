"""The cores and memory that this machine or container offers, and how workers share them."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mapmill.spec.units import MB, plural

# Measured, with a margin: the parent process, and a worker that has loaded its libraries.
_PARENT_BYTES = 40 * MB
_WORKER_BYTES = 75 * MB
# For each process: an HTTP or S3 client, and the parts that are on their way.
_NETWORK_BYTES = 50 * MB
# Sorting a full buffer holds several copies and indexes of it at once.
_BUFFER_COPIES = 6
_SMALLEST_USEFUL_BUFFER = 4 * MB
# Beyond this, hash tables and sorts miss the cache more than they save in spills.
LARGEST_BUFFER = 128 * MB
# OpenMP's, which PyTorch and Arrow read too, and those of libraries that have their own.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
)
# Holds the count that Mapmill chose, if the user has set none.
_DEFAULT_THREADS = "MAPMILL_DEFAULT_THREADS"
# Not numpy or Arrow, which every worker imports.
_THREADED_LIBRARIES = ("faiss", "lightgbm", "onnxruntime", "scipy", "sklearn", "torch", "xgboost")


def _cgroup_values(controller: str, *names: str) -> Iterator[list[str]]:
    """The fields of these files in this process's control group and in those above it."""
    groups = {"/"}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups |= {group, *map(str, Path(group).parents)}
    for group in groups:
        for root in ("/sys/fs/cgroup", f"/sys/fs/cgroup/{controller}"):
            with suppress(OSError):
                yield " ".join(Path(root + group, name).read_text() for name in names).split()


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_cgroup_values("cpu", "cpu.max"),
        *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([count or 1, *limits])


def threads_for_each(workers: int) -> int:
    return max(cores() // workers, 1)


def thread_variables(threads: int) -> dict[str, str]:
    """Defaults for a worker's numeric libraries. They never overrule the user's OMP_NUM_THREADS."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdigit():
        return dict.fromkeys(_THREAD_VARIABLES, chosen)
    return dict.fromkeys((*_THREAD_VARIABLES, _DEFAULT_THREADS), str(threads))


def thread_notes() -> tuple[str, ...]:
    """In a worker, a note of the default thread count, if the job has a library that it limits."""
    count = os.environ.get(_DEFAULT_THREADS)
    if not count or count != os.environ.get("OMP_NUM_THREADS"):
        return ()
    if not any(name in sys.modules for name in _THREADED_LIBRARIES):
        return ()
    return (
        f"numeric libraries were given {plural(int(count), 'thread')} in each worker "
        "(cores ÷ workers); OMP_NUM_THREADS sets another number",
    )


def default_memory_bytes() -> int:
    """Half of what there is, which leaves room for user code and for other programs."""
    found = [
        *_cgroup_values("memory", "memory.max"),
        *_cgroup_values("memory", "memory.limit_in_bytes"),
    ]
    limits = [int(limit) for (limit,) in found if limit.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits]) // 2


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory; 0 where it does not say."""
    with suppress(OSError):
        return int(
            Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].partition("\n")[0] or 0
        )
    return 0


@dataclass(frozen=True)
class MemoryBudget:
    """How many workers fit in memory, the buffer of each, and notes for the user."""

    workers: int
    buffer_bytes: int
    notes: tuple[str, ...] = ()


def divide_memory(
    workers: int | None, memory_bytes: int | None, networked: bool = False
) -> MemoryBudget:
    """Too little memory means fewer workers, and in the end one worker with a tiny buffer."""
    wanted, memory_bytes = workers or cores(), memory_bytes or default_memory_bytes()
    extra_bytes = _NETWORK_BYTES * networked
    room_bytes = memory_bytes - _PARENT_BYTES - extra_bytes
    worker_bytes = _WORKER_BYTES + extra_bytes
    least_bytes = worker_bytes + _BUFFER_COPIES * _SMALLEST_USEFUL_BUFFER
    count = max(min(wanted, room_bytes // least_bytes), 1)
    buffer_bytes = (room_bytes // count - worker_bytes) // _BUFFER_COPIES
    buffer_bytes = max(buffer_bytes, min(memory_bytes // 32, _SMALLEST_USEFUL_BUFFER), 1)
    notes = []
    if room_bytes < least_bytes:
        needed = (_PARENT_BYTES + extra_bytes + least_bytes) // MB
        notes.append(f"one worker needs about {needed} MB, which is more than --memory allows")
    elif count < wanted:
        notes.append(f"--memory has room for {count} of {wanted} workers")
    return MemoryBudget(count, min(buffer_bytes, LARGEST_BUFFER), tuple(notes))
