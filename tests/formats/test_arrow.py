"""Arrow IPC files and streams as input. Parquet with the same table is the reference."""

import datetime
import gzip
import io
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, job_file, pairs_of, peak_mb, run_inline, write
from test_archives import tar_of

import mapmill as mr
from mapmill.formats.readers import read
from mapmill.formats.records import ReadContext, refuse
from mapmill.spec.errors import TaskError
from mapmill.spec.tasks import Split
from mapmill.storage.local import LocalStore, blob_at

ROWS = mr.Step(lambda _, row: [(None, row)])
WORDS = ["a", None, "a word that is too long to be inline"]
TABLE = pa.table(
    {
        "n": pa.array([1, None, 3], pa.int32()),
        "view": pa.array(WORDS, pa.string_view()),
        "kind": pa.array(WORDS).dictionary_encode(),
        "tags": pa.array([["x"], None, ["y", None]], pa.list_(pa.string_view())),
        "at": pa.array([1, None, 10**18], pa.timestamp("ns", "Europe/Oslo")),
        "day": [datetime.date(2026, 1, 2), None, datetime.date(1, 1, 1)],
        "price": [Decimal("1.50"), None, Decimal("-2.00")],
        "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "point": [{"x": 1.5}, None, {"x": None}],
    }
)


def ipc(table, new=pa.ipc.new_file, rows=None, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue()


def rows_of(path, job=ROWS, **options):
    return [row for _, row in pairs_of(job, path, **options)]


FORMS = {
    "a.arrow": lambda table: ipc(table, rows=2),
    "lz4.feather": lambda table: ipc(table, compression="lz4"),
    "zstd.arrow.zst": lambda table: ipc(table, compression="zstd"),
    "stream.arrow": lambda table: ipc(table, pa.ipc.new_stream, 1, compression="zstd"),
    "old.arrows": lambda table: ipc(table, pa.ipc.new_stream, use_legacy_format=True),
    "whole.ARROW.gz": lambda table: gzip.compress(ipc(table)),
    "a.tar": lambda table: tar_of({"a.feather": ipc(table)}),
}


@pytest.mark.parametrize("name", FORMS)
def test_values_are_those_of_parquet(name):
    pq.write_table(TABLE, "a.parquet")
    expected = rows_of("a.parquet")
    assert expected[2]["view"] == WORDS[2]
    assert repr(rows_of(write(name, FORMS[name](TABLE)))) == repr(expected)
    assert rows_of(write(name, FORMS[name](TABLE[:0]))) == []


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_splits_keep_order_and_row_numbers(new):
    table = pa.table({"other": [f"row {n}" for n in range(1000)], "n": range(1000)})
    path = write("a.arrow", ipc(table, new, 100))
    assert rows_of(path, split_bytes=7000) == table.to_pylist()
    failing = mr.Step(lambda _, row: [(1 // (row["n"] - 850), 1)])
    with pytest.raises(mr.JobFailed) as caught:
        pairs_of(failing, path, split_bytes=7000)
    place = caught.value.failure.place
    assert (place.source, place.line) == ("a.arrow", 851) and "row 850" in place.text


def test_a_file_is_shared_between_splits():
    blob = blob_at(write("a.arrow", ipc(pa.table({"n": range(1000)}), rows=100)))
    reading = ReadContext(LocalStore(), "utf-8", "strict", 10**6, refuse, lambda _: None)
    halves = [(0, blob.size // 2), (blob.size // 2, blob.size)]
    splits = [Split("a", blob, "arrow", None, *half) for half in halves]
    counts = [sum(len(batch.items) for batch in read(reading, split)) for split in splits]
    assert sum(counts) == 1000 and min(counts) >= 400


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_a_batch_larger_than_the_buffer(compression):
    table = pa.concat_tables([TABLE] * 300).combine_chunks()
    path = write("a.arrow", ipc(table, compression=compression))
    assert rows_of(path, buffer_bytes=30_000) == rows_of(write("b.arrow", ipc(TABLE))) * 300


def test_a_stream_may_replace_or_extend_its_dictionary():
    chunks = [pa.array(list(text)).dictionary_encode() for text in ("ab", "abc", "z")]
    table = pa.table({"k": pa.chunked_array(chunks)})
    path = write("a.arrow", ipc(table, pa.ipc.new_stream, emit_dictionary_deltas=True))
    assert "".join(row["k"] for row in rows_of(path)) == "ababcz"


def test_a_bad_value_counts_only_in_a_column_that_is_read():
    text = pa.array([b"ok", b"\xff"]).view(pa.string())
    path = write("a.arrow", ipc(pa.table({"text": text, "n": [1, 2]}), compression="lz4"))
    assert rows_of(path, mr.Step(lambda _, row: [(None, row["n"])])) == [1, 2]
    assert rows_of(path, mr.Job(ROWS, input_columns=["absent"])) == [{}, {}]
    batches = mr.Step(mr.batch(lambda _, batch: [(None, batch)]))
    for job in (ROWS, batches):
        with pytest.raises(mr.JobFailed, match="in 'text', text is not valid UTF-8"):
            rows_of(path, job)
        assert rows_of(path, job, skip_bad_records=1) == [{"text": "ok", "n": 1}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ipc(TABLE)[:-20], "cut short"),
        (ipc(TABLE, pa.ipc.new_stream)[:-20], "cut short"),
        (ipc(TABLE, pa.ipc.new_stream) * 2, "other bytes follow"),
        (b"FEA1\0\0\0\0", "version 1"),
        (b"name,n\na,1\n", "does not begin as an Arrow"),
        (gzip.compress(b"x"), "is gzip-compressed data, not Arrow"),
        (ipc(pa.table([[1], [2]], ["a", "a"])), "same name"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(data, message):
    with pytest.raises(mr.JobFailed, match=f"a.arrow .*{message}"):
        run_inline(ROWS, write("a.arrow", data), "out")


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_damage_is_an_error_and_never_a_crash(compression):
    data, rng, errors = ipc(TABLE, compression=compression), random.Random(1), 0
    for _ in range(600):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 64, 127, 255])
        blob = blob_at(write("a.arrow", bytes(damaged)))
        reading = ReadContext(LocalStore(), "utf-8", "strict", 10**6, refuse, lambda _: None)
        reading.buffer_bytes = rng.choice([100, 10**6])
        try:
            list(read(reading, Split("a", blob, "arrow", None, 0, blob.size)))
        except TaskError:
            errors += 1
    assert errors > 50


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_one_huge_batch_stays_within_memory(compression):
    table = pa.table({"text": pa.repeat("x" * 10_000, 30_000)})
    job = job_file(
        "import mapmill as mr\ndef mapper(_, r): yield 0, len(r['text'])\nreducer = mr.sum"
    )
    path = write("a.arrow", ipc(table, compression=compression))
    assert peak_mb("run", job, path, "-o", "out.txt", "--memory", "250MB", "--workers", 1) < 250
    with open("out.txt") as file:
        assert file.read() == "0\t300000000\n"


@pytest.mark.slow
def test_a_limit_on_a_piped_stream_with_long_batches():
    path = write("a", ipc(pa.table({"n": [1] * 600_000}), pa.ipc.new_stream, 300_000))
    job = job_file("def mapper(_, row): yield None, row['n']")
    with open(path) as file:
        assert (
            cli("run", job, "-", "--input-format", "arrow", "--limit", 2, stdin=file).stdout
            == "1\n1\n"
        )
