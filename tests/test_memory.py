"""`--memory` bounds the peak of all of a run's processes, whatever the data is like."""

import sys
from pathlib import Path

import pytest
from support import job_file, peak_mb

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
LIMIT_MB = 300
COUNT = """
    import mapmill as mr

    def mapper(source, record):
        yield "records", 1

    reducer = mr.sum
"""


def run_at_limit(code, *arguments):
    """The run's peak in MB, and its output."""
    peak = peak_mb("run", job_file(code), *arguments, "-o", "out.txt", "--memory", f"{LIMIT_MB}MB")
    return peak, Path("out.txt").read_text()


def test_many_short_lines():
    Path("in.txt").write_text("short\n" * 5_000_000)
    peak, output = run_at_limit(COUNT, "in.txt")
    assert output == "records\t5000000\n"
    assert peak <= LIMIT_MB
