"""How an output is divided into parts, and joined into one JSON array."""

import gzip
import json
import random
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pytest
from support import cli, job_file, leftovers, run_inline, tree, write

import mapmill as mr
from mapmill.client.output_reader import OutputReader
from mapmill.driver.commit.base import name_parts
from mapmill.driver.options import Options
from mapmill.formats.compression import decompress
from mapmill.scheduler.effects import Publish
from mapmill.scheduler.stages import PlanResult, TaskOutput
from mapmill.spec.tasks import TaskResult, WrittenFile

ROWS = """
    def mapper(source, line):
        if line != "-":
            yield None, {"n": int(line), "text": f"a,\\n{line}"}
"""


def rows(source, line):
    if line != "-":
        yield None, {"n": int(line), "text": f"a,\n{line}"}


def expected(numbers):
    return [{"n": n, "text": f"a,\n{n}"} for n in numbers]


@pytest.mark.parametrize(
    "name, codec", [("o.json", ""), ("o.json.gz", "gzip"), ("o.JSON.zst", "zstd")]
)
@pytest.mark.parametrize("lines", ["", "---", "1", "--1-23--", "123"])
def test_json_is_one_array_whichever_tasks_write_nothing(name, codec, lines):
    source = write("in.txt", "".join(f"{line}\n" for line in lines))
    summary = run_inline(mr.Step(rows), source, name, split_bytes=2)
    data = Path(name).read_bytes()
    assert (summary.output_parts, summary.output_bytes) == (1, len(data))
    text = b"".join(decompress([data], codec, name, 1000)) if codec else data
    assert json.loads(text) == expected(map(int, lines.replace("-", "")))
    assert not leftovers()


def test_json_is_read_by_others_and_by_mapmill():
    run_inline(mr.Step(rows), write("in.txt", "1\n2\n3\n"), "o.json.gz", split_bytes=2)
    wanted = expected([1, 2, 3])
    assert pd.read_json("o.json.gz").to_dict("records") == wanted
    assert pl.read_json("o.json.gz").to_dicts() == wanted
    assert duckdb.sql("from 'o.json.gz'").pl().to_dicts() == wanted
    assert [row for _, row in OutputReader.at("o.json.gz").pairs()] == wanted


def test_json_holds_pairs_with_null_keys_and_skips_what_it_cannot_hold():
    pairs = [("a", 1.5), (None, 2.0), ("b", float("nan"))]
    step = mr.Step(lambda *_: pairs, reducer=mr.sum)
    summary = run_inline(step, write("in.txt", "x"), "o.json", skip_bad_records=1)
    wanted = [{"key": None, "value": 2.0}, {"key": "a", "value": 1.5}]
    assert (json.loads(Path("o.json").read_text()), summary.rejected) == (wanted, 1)


def test_each_part_of_a_json_folder_is_an_array():
    source = write("in.txt", "1\n-\n3\n")
    run_inline(mr.Step(rows), source, "out", output_format="json", split_bytes=2)
    parts = [json.loads(data) for name, data in tree("out").items() if name.endswith(".json")]
    assert parts == [expected([1]), [], expected([3])]


@pytest.mark.parametrize(
    "format, compression",
    [
        *[(format, None) for format in ("text", "json", "csv", "parquet", "pairs")],
        *[("jsonl", "gzip"), ("tsv", "zstd"), ("parquet", "zstd")],
    ],
)
def test_parts_have_about_the_size_on_disk_and_keep_the_order(format, compression):
    # Text that shrinks to nothing, then text that hardly shrinks.
    rng, limit = random.Random(1), 40_000
    texts = ["x" * 200] * 1000 + ["x" + rng.randbytes(100).hex() for _ in range(1500)]
    options = {"output_format": format, "compression": compression, "part_bytes": limit}
    step = mr.Step(lambda _, line: [(f"k{at}", text) for at, text in enumerate(texts)])
    summary = run_inline(step, write("in.txt", "x"), "out", **options)
    parts = {name: data for name, data in tree("out").items() if name != "_SUCCESS"}
    sizes = list(map(len, parts.values()))
    assert len(sizes) == summary.output_parts > 3
    assert 0.85 * limit < min(sizes[:-1]) and max(sizes) < 1.2 * limit
    reader = OutputReader.at("out")
    assert [Path(blob.location).name for blob in reader.blobs] == list(parts)
    assert list(reader.pairs()) == [(f"k{at}", text) for at, text in enumerate(texts)]
    if format == "csv":
        assert all(data.startswith(b"key,value\n") for data in parts.values())


def test_parts_of_all_tasks_and_folders_are_numbered_in_order():
    job = mr.Job(
        mr.Step(lambda _, line: [(each, None) for each in line]),
        output_folder=lambda key, _: "big" if key.isupper() else "",
    )
    run_inline(job, write("in.txt", "aBc\n\n\n\n\nDEf\n"), "out", part_bytes=1, split_bytes=4)
    found = tree("out")
    del found["_SUCCESS"]
    assert found == {
        "big/part-00000.txt": b"B\n",
        "big/part-00003.txt": b"D\n",
        "big/part-00004.txt": b"E\n",
        "part-00000.txt": b"a\n",
        "part-00001.txt": b"c\n",
        "part-00003.txt": b"f\n",
    }


def test_an_empty_output_has_one_part_whatever_the_size():
    options = {"output_format": "csv", "compression": "gzip", "part_bytes": 1}
    run_inline(mr.Step(rows), write("in.txt", "-"), "out", **options)
    assert gzip.decompress(tree("out")["part-00000.csv.gz"]) == b"key,value\n"


def test_names_sort_in_order_past_99_999():
    task = TaskOutput("work", TaskResult((WrittenFile("part-0", 1),) * 50_001))
    output = name_parts(Publish(PlanResult([task, task]), {}, 0), Options("out"))
    names = [part.name for part in output.manifest.parts]
    assert names == sorted(set(names)) and names[-1] == "part-100001.txt"


@pytest.mark.parametrize("output", [None, "out.csv", "out.json"])
def test_part_size_is_refused_for_a_single_file(output):
    with pytest.raises(mr.UsageError, match=r"--part-size .* -o must name a folder"):
        Options(output, part_bytes=1000)


@pytest.mark.slow
def test_json_and_part_size_from_the_command_line_and_on_s3(bucket):
    job, source = job_file(ROWS), write("in.txt", "1\n-\n3\n4\n")
    printed = cli("run", job, source, "--output-format", "json", "--split-size", 2).stdout
    assert json.loads(printed) == expected([1, 3, 4])
    for name, options in {"o.json.gz": {}, "out": {"part_size": 1, "output_format": "csv"}}.items():
        result = mr.run(job, source, f"{bucket.url}/{name}", split_size=4, **options)
        assert [int(row["n"]) for _, row in result.pairs()] == [1, 3, 4]
    assert result.summary.output_parts == 3
