"""What mypy says of a user's program."""

import re
import subprocess
import sys
from typing import get_args

import pytest
from support import ROOT, job_file

from mapmill.spec import formats

PROGRAM = """
    from collections.abc import Iterator
    from functools import cache, partial
    from pathlib import Path
    from typing import Any

    import polars as pl

    import mapmill as mr

    def words(source: str, line: str) -> Iterator[tuple[str, int]]:
        yield line, 1

    def silent(source: str, row: dict[str, Any], scale: int = 1) -> None: ...

    def scaled(scale: int, key: int, value: float) -> list[tuple[int, float]]:
        return [(key, scale * value)]

    def one(line: str) -> Iterator[tuple[str, int]]:
        yield line, 1

    class Counter:
        def __call__(self, key: str, values: Iterator[int]) -> None: ...

        def method(self, key: str, value: int) -> None: ...

        def finish(self) -> Iterator[tuple[str, int]]:
            yield "n", 1

    class Batches:
        @mr.batch
        def __call__(self, source: str, batch: Any) -> None: ...

    class One:
        def __call__(self, line: str) -> None: ...

    step = mr.Step(words, mr.sum, mr.top(3), sort_values=abs)
    mr.Step(silent, reducer=Counter)
    mr.Step(Counter().method, reducer=Counter())
    mr.Step(partial(scaled, 2), reducer=lambda key, values: [(key, sum(values))])
    mr.Step(mr.batch(words), reducer=cache(silent))
    mr.Step(Batches)
    mr.Step(mr.command("cat"), reducer=mr.command("cat"))
    job = mr.Job(step, input_format="arrow")
    first = mr.run(job, Path("in"), output_format="parquet", compress="zstd", on="ray")
    mr.run(job, {"a": ["in", first], "b": pl.DataFrame(), "c": mr.records(range(3))})
    mr.test(job, pl.DataFrame(first))

    mr.Step(one)  # wrong
    mr.Step(One)  # wrong
    mr.Step(mr.batch(one))  # wrong
    mr.Step(words, reducer=scaled)  # wrong
    mr.Job(step, input_format="jsnol")  # wrong
    mr.run(job, "in", output_format="parqet")  # wrong
    mr.run(job, "in", input_format="text")  # wrong
    mr.run(job, "in", compress="zip")  # wrong
    mr.run(job, "in", on="spark")  # wrong
    mr.run(job, "in", encoding_errors="ignore")  # wrong
    mr.run(job, [1, 2])  # wrong
"""


def test_the_literals_are_the_choices():
    assert set(get_args(formats.OutputFormat)) == set(formats.OUTPUT_EXTENSIONS)
    assert set(get_args(formats.OutputCompression)) == set(formats.OUTPUT_COMPRESSIONS)


@pytest.mark.slow
def test_mypy_finds_exactly_the_wrong_calls(tmp_path):
    path = job_file(PROGRAM, tmp_path / "program.py")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True
    )
    found = set(map(int, re.findall(r"program\.py:(\d+): error", done.stdout)))
    wrong = {n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout + done.stderr
