"""Mapmill through its Python API."""

import sys
from pathlib import Path

import mapmill as mr

if __name__ == "__main__":
    name, folder, output, *options = sys.argv[1:]
    params = dict(option.split("=") for option in options if option != "--param")
    mr.run(Path(__file__).parents[1] / "jobs" / f"{name}.py", [folder], output, params=params)
