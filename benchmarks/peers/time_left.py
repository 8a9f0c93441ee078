"""Runs a job, and says how far off its time left was at worst, from a fifth of the way through.

The last second is left out, since time left is shown in whole seconds.
"""

import sys
import time
from pathlib import Path
from unittest import mock

import mapmill as mr
from mapmill.client.progress import ProgressDisplay
from mapmill.spec.summary import Progress


def main(name: str, folder: str, output: str, file: str = "") -> None:
    shown: list[tuple[float, Progress]] = []
    job = Path(__file__).parents[1] / "jobs" / f"{name}.py"
    with mock.patch.object(
        ProgressDisplay, "update", lambda _, progress: shown.append((time.monotonic(), progress))
    ):
        mr.run(job, Path(folder, file), output)
    start_s, end_s = shown[0][0], shown[-1][0]
    errors = [
        abs(progress.time_left.job_s / (end_s - at_s) - 1)
        for at_s, progress in shown
        if progress.time_left and start_s + (end_s - start_s) / 5 <= at_s <= end_s - 1
    ]
    print(f"was off by {max(errors, default=1):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
