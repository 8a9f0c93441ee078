"""Start a Ray cluster of two one-CPU nodes where there is only loopback, and time jobs on it."""

import os
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.cases.slow_model import download_model
from benchmarks.engines import ROOT
from benchmarks.isolation import INSIDE, isolate

sys.path.append(str(ROOT / "tests"))

from ray_nodes import RayNodes

if __name__ == "__main__":
    arguments = sys.argv[1:] or ["ray", "slow-model"]
    if {"slow-model", "embed"} & set(arguments):
        download_model()
    if not isolate():
        sys.exit("Ray needs `unshare -rn`")
    with ExitStack() as stack:
        # Enough that Ray Data does not spill.
        nodes = RayNodes(stack, STORE_MB="3000")
        command = [sys.executable, "-m", "benchmarks", *arguments]
        status = subprocess.call(command, env={**os.environ, **nodes.env, INSIDE: "1"})
    sys.exit(status)
