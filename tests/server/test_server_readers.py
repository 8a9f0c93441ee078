"""Partition columns, `.json` and `input_format` functions in a server's jobs."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import job_file, write

pytestmark = pytest.mark.slow


def test_uploads_and_results_keep_their_partition_columns(user):
    pq.write_to_dataset(pa.table({"n": [1, 2], "k": ["a/b", None]}), "env=x/lake", ["k"])
    first = job_file("""
        def mapper(source, row):
            yield None, row

        def output_folder(key, row):
            return f"half={row['n'] // 2}"
    """)
    array = write("a.json", '[{"n": 3, "k": "c"}]')
    id = user.finished(first, "env=x/lake", array, "--output-format", "parquet").id
    copy = job_file("def mapper(source, row): yield None, row", "copy_rows.py")
    pairs = user.json("results", user.finished(copy, f"job:{id}", "--output-format", "jsonl").id)[
        "pairs"
    ]
    assert sorted((row for _, row in pairs), key=lambda row: row["n"]) == [
        {"n": 1, "k": "a/b", "half": "0"},
        {"n": 2, "k": None, "half": "1"},
        {"n": 3, "k": "c", "half": "1"},
    ]


def test_a_function_reads_uploads(user):
    job = job_file("""
        def input_format(source, stream):
            return stream.read().decode().split(";")

        def mapper(source, word):
            yield word, 1
    """)
    id = user.finished(job, write("a.dat", "x;y")).id
    assert user.json("results", id)["pairs"] == [["x", 1], ["y", 1]]
