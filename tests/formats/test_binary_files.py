"""A binary file is never read as text, and text is never taken for a binary file."""

import gzip
import io
import pickle
import random
import sqlite3
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MR, WORDCOUNT, job_file, write
from test_archives import parquet_of, tar_of, zip_of
from test_compression import COMPRESS
from test_reading_lines import failure, records

from mapmill.formats.readers import read
from mapmill.formats.records import ReadContext, refuse
from mapmill.formats.signatures import identify
from mapmill.spec.errors import TaskError
from mapmill.spec.tasks import Split
from mapmill.storage.local import LocalStore, blob_at

TEXT = b"".join(b"line %d\n" % number for number in range(300))


def written(write_to):
    write_to(file := io.BytesIO())
    return file.getvalue()


def sqlite_database():
    database = sqlite3.connect(":memory:")
    database.execute("create table t (a)")
    return database.serialize()


def arrow_file(file):
    with pa.ipc.new_file(file, pa.schema([("a", pa.int64())])):
        pass


BINARY = {
    **{name: compress(TEXT) for name, compress in COMPRESS.items()},
    "zip": zip_of({"a.txt": TEXT}),
    "tar": tar_of({"a.txt": TEXT}),
    "Parquet": parquet_of([1, 2]),
    "lz4": pa.compress(TEXT, "lz4", asbytes=True),
    "SQLite": sqlite_database(),
    "spreadsheet": zip_of({"[Content_Types].xml": "<Types/>", "xl/workbook.xml": "<workbook/>"}),
    "PNG": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(13),
    "JPEG": b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\0",
    "GIF": b"GIF89a\1\0\1\0\x80\0\0",
    "BMP": b"BM\x3a\0\0\0\0\0\0\0\x36\0\0\0\x28\0\0\0",
    "PDF": b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",
    "sound": b"ID3\4\0\0\0\0\0\x23TSSE",
    "program": Path(sys.executable).read_bytes()[:5000],
    "Arrow": written(arrow_file),
    "numpy": written(lambda file: np.save(file, np.arange(3))),
    "pickle": pickle.dumps(["a", "b"], 5),
    "binary data": random.Random(1).randbytes(5000),
}
LENIENT = {"encoding": "latin-1", "encoding_errors": "replace", "skip_bad_records": 9999}


@pytest.mark.parametrize("what", BINARY)
def test_a_binary_file_is_refused_by_what_it_is(what):
    path = write("in", BINARY[what])
    message = failure(path).message
    assert what in message and ", not text: " in message and "--encoding" not in message
    assert failure(path, **LENIENT).message == message
    assert failure(path, split_bytes=len(BINARY[what]) // 3).message == message
    assert records(path, input_format="bytes") == [BINARY[what]]


@pytest.mark.parametrize("format", ["lines", "jsonl", "csv", "tsv", "files"])
@pytest.mark.parametrize("options", [{}, {"encoding": "utf-16"}, {"split_bytes": 7}])
def test_in_every_text_format_also_after_decompression(format, options):
    options = {"input_format": format, **options}
    assert "in.csv is a zip archive" in failure(write("in.csv", BINARY["zip"]), **options).message
    path = write("in.gz", gzip.compress(BINARY["tar"]))
    assert "what in.gz unpacks to is a tar archive" in failure(path, **options).message


def test_a_later_split_refuses_the_file_too():
    blob = blob_at(write("in", BINARY["tar"]))
    reading = ReadContext(LocalStore(), "utf-8", "strict", 100, refuse, print)
    with pytest.raises(TaskError, match="a tar archive"):
        list(read(reading, Split("in", blob, "lines", None, 600, 700)))


def test_on_standard_input_and_for_a_command():
    for job in ([job_file(WORDCOUNT)], ["--mapper", "cat"]):
        done = subprocess.run([*MR, "run", *job, "-"], input=BINARY["gzip"], capture_output=True)
        assert done.returncode == 1 and not done.stdout
        assert b"standard input is gzip-compressed data, not text" in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        np.arange(1000).tobytes(),
        np.arange(100).tobytes(),
        np.arange(500.0).tobytes(),
        np.array([200, 1, 2] * 300, np.int32).tobytes(),
        pickle.dumps({"a": [1, 2, 300]}, 2),
    ],
    ids=["integers", "valid UTF-8", "floats", "valid UTF-32", "old pickle"],
)
def test_a_binary_file_with_few_kinds_of_bytes(content):
    message = failure(write("in", content)).message
    assert ", not text: " in message and "--encoding" not in message


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_log_with_a_run_of_zeros_is_text(encoding):
    lines = ["café", "\0" * 3000 + "next"]
    assert records(write("in", "\n".join(lines).encode(encoding)), encoding=encoding) == lines


def test_parquet_with_no_rows_is_known_too():
    empty = written(lambda file: pq.write_table(pa.table({"a": pa.array([], pa.int8())}), file))
    assert identify(empty).name == "a Parquet file"
    assert identify(zlib.compress(random.randbytes(9000))).name.startswith("deflate")


STARTS = ["BM", "PAR1", "MZ", "BZh", "BZh9", "ID3", "PK", "GIF89a", "RIFF", "ORC", "SEQ", "Obj"]
STARTS += ["x^2", "xÚ", "x", "%PDF-1.7 is a header", "SQLite format 3", "II*", "OggS"]


@pytest.mark.parametrize("start", STARTS)
def test_text_that_begins_like_a_binary_file(start):
    for rest in ("\n", "W,1\n", " café\n" * 900, "\x01a\x01b\x02c\n" * 900, "\nab\ncd\n\0\n"):
        for encoding in ("utf-8", "latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
            assert identify((start + rest).encode(encoding), or_unknown=True) is None
    assert records(write("in", f"{start}\nb\n")) == [start, "b"]


@given(
    st.text(st.characters(categories=["L", "N", "P", "S", "Z"]), max_size=300),
    st.sampled_from(["utf-8", "utf-16", "utf-16-be", "utf-32", "gb18030", "shift_jis", "cp037"]),
)
def test_text_in_any_script_and_encoding_is_text(text, encoding):
    assert identify(f"{text}\n".encode(encoding, "replace") * 20, or_unknown=True) is None
