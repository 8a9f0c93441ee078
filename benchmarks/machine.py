"""Describe the hardware and software behind the numbers."""

import os
import platform
import re
import subprocess
from importlib import metadata

PACKAGES = ("mapmill", "pyarrow", "numpy", "pyspark", "duckdb", "polars", "datatrove")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    model = re.search(r"^Model name:\s*(.+)$", _output_of("lscpu"), re.MULTILINE)
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{cores()} cores of {model[1] if model else platform.processor()} ({platform.machine()}), "
        f"{memory_gib:.0f} GiB, {platform.system()} {platform.release()}"
    )


def versions() -> str:
    found = [f"{platform.python_implementation()} {platform.python_version()}"]
    for name in PACKAGES:
        found += [f"{name} {each.version}" for each in metadata.distributions(name=name)][:1]
    return ", ".join(found + _output_of("java", "--version").splitlines()[:1])


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except FileNotFoundError:
        return ""
