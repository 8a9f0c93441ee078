"""Mapmill from a DataFrame to another. Loading the first and summing the second are timed too."""

import sys
from pathlib import Path

import pandas as pd

import mapmill as mr


def totals(frame: pd.DataFrame) -> bytes:
    cents = int((frame["euros"] * 100).round().sum())
    return f"{len(frame)} {frame['user'].sum()} {cents} {(frame['shop'] == '7').sum()}".encode()


if __name__ == "__main__":
    name, folder, output = sys.argv[1:]
    job = Path(__file__).parents[1] / "jobs" / f"{name}.py"
    result = mr.run(job, pd.read_feather(Path(folder, "visits.arrow"))).to_pandas()
    Path(output).mkdir()
    Path(output, "part-00000").write_bytes(totals(result))
