"""Mapmill through its Python API."""

import sys
from pathlib import Path

import mapmill as mr

if __name__ == "__main__":
    name, folder, output, *options = sys.argv[1:]
    given = list(zip(options[::2], options[1::2], strict=True))
    params = dict(value.split("=") for flag, value in given if flag == "--param")
    others = {flag[2:].replace("-", "_"): value for flag, value in given if flag != "--param"}
    job = Path(__file__).parents[1] / "jobs" / f"{name}.py"
    mr.run(job, [folder], output, params=params, **others)
