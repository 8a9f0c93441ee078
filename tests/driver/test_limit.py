"""`--limit`: exactly the first records of each input name, with little read beyond them."""

import gzip
import itertools
import json
import os
import random
import shutil
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from services import Relay
from support import pairs_of, run_inline, write

import mapmill as mr
from mapmill.client.inline import InlineExecutor
from mapmill.scheduler import input_planner
from mapmill.spec.job import NamedInput
from mapmill.spec.units import KB, MB
from mapmill.storage.local import LocalStore


@pytest.fixture(autouse=True)
def three_workers(monkeypatch):
    """Plan for several workers, and count files in several spans."""
    monkeypatch.setattr(InlineExecutor, "workers", 3)
    monkeypatch.setattr(input_planner, "_SPAN_BYTES", 64 * KB)


@pytest.fixture
def read_bytes(monkeypatch):
    counts, read = Counter(), LocalStore.read

    def counting(self, blob, start, end):
        counts[Path(blob.location).name] += end - start
        return read(self, blob, start, end)

    monkeypatch.setattr(LocalStore, "read", counting)
    return counts


def number(source, row):
    yield None, int(row["n"])


@mr.batch
def numbers(source, batch):
    yield None, batch["n"].cast(pa.int64())


def as_jsonl(some):
    return "".join(f'{{"n": {n}}}\n\n' for n in some).encode()


def as_csv(some):
    return ("n,note\n" + "".join(f'{n},"two\nlines"\n' for n in some)).encode()


def as_parquet(some):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": list(some)}), sink, row_group_size=30)
    return sink.getvalue().to_pybytes()


def as_arrow(some):
    sink, table = pa.BufferOutputStream(), pa.table({"n": list(some)})
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, 30)
    return sink.getvalue().to_pybytes()


WRITERS = {
    "arrow": as_arrow,
    "jsonl": as_jsonl,
    "csv": as_csv,
    "json": lambda some: json.dumps([{"n": n} for n in some]).encode(),
    "jsonl.gz": lambda some: gzip.compress(as_jsonl(some)),
    "parquet": as_parquet,
}


def values_of(job, inputs, **options):
    return [value for _, value in pairs_of(job, inputs, **options)]


@pytest.mark.parametrize(
    "archive", [None, *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("zip", "gztar"))]
)
@pytest.mark.parametrize("extension", WRITERS)
def test_every_step_gets_the_first_records_across_files(extension, archive, monkeypatch):
    monkeypatch.setattr(input_planner, "_SPAN_BYTES", 600)
    for at in range(3):
        write(f"in/{at}.{extension}", WRITERS[extension](range(100 * at, 100 * at + 100)))
    path = shutil.make_archive("packed", archive, "in") if archive else "in"
    job = mr.Job(
        mr.Step(number, name="one"),
        mr.Step(numbers, input="input", name="two"),
        mr.Step(input=["one", "two"]),
    )
    # An archive's order is its own.
    expected = values_of(mr.Step(number), path)[:173] if archive else list(range(173))
    assert values_of(job, path, limit=173, split_bytes=300) == expected * 2


@pytest.mark.parametrize("limit, expected", [(1, 1), (3, 3), (5, 5), (6, 5)])
def test_each_name_has_its_own_limit_and_the_summary_says_so(limit, expected):
    one, two = write("1.txt", "a\nb\nc"), write("2.txt", "d\ne\n")
    inputs = [NamedInput("x", one), NamedInput("y", write("y.txt", "y")), NamedInput("x", two)]
    summary = run_inline(mr.Step(lambda _, line: [(None, line)]), inputs, "out.txt", limit=limit)
    lines = Path("out.txt").read_text().split()
    assert [line for line in lines if line != "y"] == list("abcde")[:expected] and "y" in lines
    assert summary.input_records == expected + 1
    assert any("--limit ended the input 'x'" in note for note in summary.notes) == (limit <= 5)


@pytest.mark.parametrize("output", ["out.pairs", "out.parquet", "out.csv", "out.json"])
def test_an_input_with_no_records(output):
    summary = run_inline(mr.Step(number), write("in.csv", "n,m\n"), output, limit=2)
    assert (summary.input_records, summary.output_pairs) == (0, 0)


def test_an_input_function_is_not_run_to_its_end():
    job = mr.Job(mr.Step(), input_format=lambda source, stream: itertools.count())
    assert values_of(job, write("in", "x"), limit=5000) == list(range(5000))


def test_commands_pairs_and_whole_files():
    path = write("in/a.txt", "".join(f"{n}\n" for n in range(50)))
    run_inline(mr.Step(mr.command("cat")), path, "cat.txt", limit=7, split_bytes=1)
    assert Path("cat.txt").read_text().split() == list("0123456")
    run_inline(mr.Step(), path, "all.pairs")
    assert values_of(mr.Step(), "all.pairs", input_format="pairs", limit=3) == list("012")
    write("in/b.txt", "b"), write("in/c.txt", "c")
    assert values_of(mr.Step(), "in", input_format="files", limit=2)[1:] == ["b"]


@pytest.mark.parametrize("name", ["in.txt", "in.txt.gz"])
def test_little_is_read_beyond_the_limit(name, read_bytes):
    text = random.Random(1).randbytes(2_000_000).hex("\n", 50).encode()
    write(name, gzip.compress(text, 1) if name.endswith("gz") else text), write("later.txt", "x")
    summary = run_inline(mr.Step(), [name, "later.txt"], "out", limit=10)
    assert (summary.input_records, summary.input_files) == (10, 1)
    assert read_bytes[name] < 300 * KB and not read_bytes["later.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.txt", "in.txt.gz", "in.parquet"])
def test_little_is_fetched_from_s3(name, bucket, monkeypatch):
    monkeypatch.setattr(input_planner, "_SPAN_BYTES", 16 * MB)
    text = random.Random(1).randbytes(10 * MB).hex("\n", 50)
    lines = text.split()
    if name.endswith("parquet"):
        pq.write_table(pa.table({"line": lines}), name, compression="none")
        lines = [{"line": line} for line in lines[:10]]
    else:
        write(name, gzip.compress(text.encode(), 0) if name.endswith("gz") else text)
    url, relay = bucket.put(name, Path(name).read_bytes()), Relay(bucket.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    assert values_of(mr.Step(), url, limit=10) == lines[:10]
    assert relay.passed_bytes < (8 if name.endswith("parquet") else 3) * MB


def test_a_compressed_file_is_shared_between_workers():
    path = write("in.jsonl.gz", WRITERS["jsonl.gz"](range(60_000)))
    summary = run_inline(mr.Step(number), path, "out", limit=50_000)
    assert summary.output_parts == 3
    parts = sorted(Path("out").glob("part-*"))
    assert [int(n) for part in parts for n in part.read_text().split()] == list(range(50_000))


def with_bad_text(some):
    texts = pa.array([b"ok"] * len(some) + [b"\xff"] * 3).view(pa.string())
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": [*some, 0, 0, 0], "text": texts}), sink)
    return sink.getvalue().to_pybytes()


FAULTS = {
    "bad.jsonl": as_jsonl(range(500)) + b"{bad\n",
    "undecodable.jsonl": as_jsonl(range(500)) + b'"\xff"\n',
    "bad.json": json.dumps([{"n": n} for n in range(500)]).encode()[:-1] + b", bad, 1]",
    "cut.json": json.dumps([{"n": n} for n in range(500)]).encode()[:-1] + b', {"n',
    "short.csv": as_csv(range(500)) + b"1\n",
    "unclosed.csv": as_csv(range(500)) + b'1,"open\n',
    "stray.csv": as_csv(range(500)) + b'1,"open\n2,"x"y\n',
    "joined.tsv": b"n\tt\n" + b"".join(b"%d\tx\n" % n for n in range(500)) + b'1\t"a\n2\tb"\n',
    "cut.jsonl.gz": gzip.compress(as_jsonl(range(500)) + b"{")[:-8],
    "text.parquet": with_bad_text(range(500)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_only_within_the_limit(name):
    job, path = mr.Step(lambda _, row: number(_, row)), write(name, FAULTS[name])
    assert values_of(job, path, limit=500) == list(range(500))
    with pytest.raises(mr.JobFailed, match=name):
        pairs_of(job, path, limit=501)


def test_bad_records_count_and_are_listed_once():
    path = write("in.jsonl", "".join("bad\n" if n % 3 else f'{{"n": {n}}}\n' for n in range(60)))
    options = {"limit": 20, "skip_bad_records": 13, "split_bytes": 1}
    summary = run_inline(mr.Step(number), path, "out.txt", **options)
    assert Path("out.txt").read_text().split() == [str(n) for n in range(0, 20, 3)]
    listed = map(json.loads, Path(summary.rejected_file).read_text().splitlines())
    assert [entry["line"] - 1 for entry in listed] == [n for n in range(20) if n % 3]


def test_a_failure_names_its_own_line():
    path = write("in.csv", "n,m\n" + "1,1\n" * 40 + "x,1\n" + "1,1\n" * 40)
    with pytest.raises(mr.JobFailed, match=r"in\.csv\D+42"):
        pairs_of(mr.Step(number), path, limit=50, split_bytes=1)


@pytest.mark.parametrize("format, start", [("jsonl", b""), ("csv", b"n,note\n")])
def test_an_endless_pipe(format, start):
    os.mkfifo("pipe")

    def feed():
        with suppress(BrokenPipeError), open("pipe", "wb", buffering=0) as pipe:
            pipe.write(start)
            for n in range(0, 10**12, 100):
                pipe.write(WRITERS[format](range(n, n + 100)).removeprefix(start))

    (feeder := threading.Thread(target=feed, daemon=True)).start()
    found = values_of(mr.Step(number), "pipe", input_format=format, limit=20_000)
    feeder.join(10)
    assert found == list(range(20_000)) and not feeder.is_alive()


@pytest.mark.slow
def test_endless_data_from_python():
    batches = (pa.record_batch({"n": [n, n + 1]}) for n in itertools.count(0, 2))
    inputs = {
        "table": pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches),
        "values": mr.records({"n": n} for n in itertools.count(10)),
    }
    result = mr.run(mr.Step(lambda _, row: [(None, row["n"])]), inputs, limit=3)
    assert [value for _, value in result.pairs()] == [0, 1, 2, 10, 11, 12]


@pytest.mark.parametrize("limit", [0, -1, 1.5, "3", True])
def test_the_limit_is_a_positive_number(limit):
    with pytest.raises(mr.UsageError, match="--limit must be a whole number"):
        mr.run(mr.Step(), "in", limit=limit)
