"""`--memory` bounds the peak of all of a run's processes, whatever the data is like."""

import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import job_file, peak_mb

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
LIMIT_MB = 300
COUNT = """
    import mapmill as mr

    def mapper(source, record):
        assert record is not None  # So that all its columns are read.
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


@pytest.mark.parametrize(
    "value, lines",
    [
        ("1 << 200_000 + n if n > 2000 else n", 25_000),
        ("(n, 1 << 200_000 + n)", 20_000),
        ("tuple(tuple(f'{n + i + j:0100}' for i in range(16)) for j in range(16))", 20_000),
    ],
    ids=["integers that turn huge", "huge integers in tuples", "wide tuples"],
)
def test_large_values_of_any_type(value, lines):
    Path("in.txt").write_text("".join(f"{n}\n" for n in range(lines)))
    code = f"""
        def mapper(_, line):
            n = int(line)
            yield n % 2, {value}

        def reducer(key, values):
            yield key, sum(1 for _ in values)
    """
    peak, output = run_at_limit(code, "in.txt", "--split-size", "1MB")
    assert output == f"0\t{lines // 2}\n1\t{lines // 2}\n"
    assert peak <= LIMIT_MB


@pytest.mark.parametrize(
    "value, key",
    [("event", "value['t']"), ("(event['t'], set(range(100)))", "value[0]")],
    ids=["dicts", "sets"],
)
def test_sorted_values_that_are_far_larger_than_their_pickles(value, key):
    count = 150_000
    with open("in.jsonl", "w") as file:
        for n in range(count):
            fields = {f"field{at}": f"text{n % (at + 2)}" for at in range(24)}
            file.write(json.dumps({"t": n * 104_729 % count, **fields}) + "\n")
    code = f"""
        def mapper(_, event):
            yield "all", {value}

        def sort_values(value):
            return {key}

        def reducer(key, values):
            yield key, sum(sort_values(value) == at for at, value in enumerate(values))
    """
    peak, output = run_at_limit(code, "in.jsonl", "--workers", "1")
    assert output == f"all\t{count}\n"
    assert peak <= LIMIT_MB


def test_very_many_files():
    for folder in range(200):
        Path(f"in/{folder}").mkdir(parents=True)
        for name in range(1000):
            Path(f"in/{folder}/document-{name}.txt").write_bytes(b"x")
    peak, output = run_at_limit(COUNT, "in")
    assert output == "records\t200000\n"
    assert peak <= LIMIT_MB


LINE_MB = 200


@pytest.mark.parametrize(
    "name, start, unit, end",
    [
        ("in.txt", b"", b"xxxxxxxx", b""),
        ("in.txt.gz", b"", b"xxxxxxxx", b""),
        ("in.jsonl", b'{"text": "', b"xxxxxxxx", b'"}'),
        ("in.jsonl", b'{"text": "', b"xxxxxx\\n", b'"}'),
    ],
)
def test_one_very_long_line_is_all_that_comes_on_top(name, start, unit, end):
    with gzip.open(name, "wb", 1) if name.endswith(".gz") else open(name, "wb") as file:
        file.writelines([b"1\n", start, *[unit * 2**17] * LINE_MB, end, b"\n2\n"])
    peak, output = run_at_limit(COUNT, name)
    assert output == "records\t3\n"
    assert peak <= LIMIT_MB + LINE_MB


@pytest.mark.parametrize("format", ["gztar", "zip"])
def test_an_archive_that_is_larger_than_the_limit(format):
    Path("in").mkdir()
    with open("in/a.txt", "w") as file:
        file.writelines([("x" * 999 + "\n") * 1000] * 400)
    peak, output = run_at_limit(COUNT, shutil.make_archive("in", format, "in"))
    assert output == "records\t400000\n"
    assert peak <= LIMIT_MB


@pytest.mark.parametrize(
    "setting, options",
    [
        ("", ["-o", "out.json"]),
        ("", ["-o", "out", "--output-format", "parquet", "--part-size", "20MB"]),
        ("output_schema = {'n': 'int32', 'text': 'string'}", ["-o", "out.parquet"]),
        ("def input_format(source, stream): return map(json.loads, stream)", ["-o", "out.jsonl"]),
    ],
    ids=["json", "part size", "schema", "format function"],
)
def test_a_copy_of_rows_that_are_larger_than_the_limit(setting, options):
    count = 40_000
    with open("in.json", "w") as file:
        file.writelines(f'{{"n":{n},"text":"{os.urandom(5000).hex()}"}}\n' for n in range(count))
    job = job_file(f"import json\n{setting}\ndef mapper(source, row): yield None, row")
    assert peak_mb("run", job, "in.json", *options, "--memory", f"{LIMIT_MB}MB") <= LIMIT_MB
    assert run_at_limit(COUNT, options[1])[1] == f"records\t{count}\n"


def texts(count, size):
    return [os.urandom(size // 2).hex() for _ in range(count)]


SMALL_PAGES = {"use_dictionary": False, "write_batch_size": 4}
PARQUET = {
    "rows that grow": (lambda: {"d": ["a"] * 100_000 + ["x" * 200_000] * 2500}, SMALL_PAGES),
    "lists that grow": (lambda: {"d": [[0.5]] * 100_000 + [np.arange(25e3)] * 1000}, {}),
    "a long value that repeats": (lambda: {"d": texts(20_000, 8) + ["x" * 200_000] * 2500}, {}),
    "200 columns": (lambda: {f"c{at}": np.random.random(150_000) for at in range(200)}, {}),
    "documents": (lambda: {"d": texts(5000, 50_000)}, {}),
    "nested documents": (lambda: {"d": [[{"text": each}] for each in texts(5000, 50_000)]}, {}),
    "documents for two workers": (lambda: {"d": texts(5000, 50_000)}, {"row_group_size": 1250}),
}


@pytest.mark.parametrize("columns, options", PARQUET.values(), ids=list(PARQUET))
def test_parquet(columns, options):
    pq.write_table(table := pa.table(columns()), "in.parquet", **options)
    peak, output = run_at_limit(COUNT, "in.parquet")
    assert output == f"records\t{len(table)}\n"
    assert peak <= LIMIT_MB


def test_whole_parquet_rows_are_read_beside_the_columns_in_use():
    columns = {f"c{at}": np.random.random(150_000) for at in range(200)}
    columns["c0"][::10_000] = 0
    pq.write_table(pa.table(columns), "in.parquet")
    cells = ", ".join(f"row['c{at}']" for at in range(100))
    code = f"def mapper(_, row): 1 / min({cells})"
    peak, _ = run_at_limit(code, "in.parquet", "--skip-bad-records", 15)
    assert Path("_out.txt.rejected.jsonl").read_text().count("'c199'") == 15
    assert peak <= LIMIT_MB


def test_parquet_pages_as_large_as_the_limit_are_held_once_and_one_at_a_time():
    pq.write_table(pa.table({"d": texts(600, 10**6)}), "in.parquet", row_group_size=300)
    peak, output = run_at_limit(COUNT, "in.parquet")
    assert output == "records\t600\n"
    # Beside the page: the driver and two idle workers.
    assert peak <= 300 + 150
