import bz2
import gzip
import io
import json
import lzma
import math
import os
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import WORDCOUNT, cli, job_file, pairs_of, run_inline, write

import mapmill as mr

COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def records(path, **options):
    return [record for _, record in pairs_of(mr.Step(), path, **options)]


def failure(path, step=None, **options):
    with pytest.raises(mr.JobFailed) as raised:
        pairs_of(step or mr.Step(), path, **options)
    return raised.value.failure


@pytest.mark.parametrize(
    "content, expected",
    [
        (b"ab\ncdefgh\ni", ["ab", "cdefgh", "i"]),
        (b"x\r\nyy\r\nz\r\n", ["x", "yy", "z"]),
        (b"x\ryy\r\rz", ["x", "yy", "", "z"]),
        (b"\xef\xbb\xbfk\nk\n", ["k", "k"]),
        (b"\n\na\n\n", ["", "", "a", ""]),
        ("é\u2028\x0c\0€\n".encode(), ["é\u2028\x0c\0€"]),
    ],
)
def test_each_line_is_read_once_at_every_split_size(content, expected):
    for path in (write("in.txt", content), write("in.gz", gzip.compress(content))):
        for size in range(1, len(content) + 2):
            assert records(path, split_bytes=size) == expected


@given(
    st.text("ab\r\né€ ", max_size=40),
    st.integers(1, 30),
    st.sampled_from([16, 48, 1 << 22]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", *COMPRESS]),
)
def test_lines_are_those_that_python_reads(text, size, buffer_bytes, encoding, extension):
    path = write(f"in{extension}", COMPRESS.get(extension, bytes)(text.encode(encoding)))
    expected = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    assert records(path, split_bytes=size, buffer_bytes=buffer_bytes, encoding=encoding) == expected


@given(
    st.lists(st.sampled_from(["a\n", "bb\r\n", "c\r", "é\n"])),
    st.integers(1, 20),
    st.sampled_from(["", ".gz"]),
)
def test_a_failure_names_its_line_at_any_split_size(before, size, extension):
    content = ("".join(before) + "boom\nafter\n").encode()
    path = write(f"in{extension}", COMPRESS.get(extension, bytes)(content))
    step = mr.Step(lambda _, line: [(line, 1 / (line != "boom"))])
    place = failure(path, step, split_bytes=size, buffer_bytes=64).place
    assert (place.source, place.line, place.text) == (path, len(before) + 1, "boom")


@pytest.mark.parametrize("extension", COMPRESS)
class TestCompressed:
    def test_every_member_is_read(self, extension):
        compress = COMPRESS[extension]
        path = write(f"IN.TXT{extension.upper()}", compress(b"ant\n") + compress(b"bee\n"))
        for size in (None, *range(1, os.path.getsize(path) + 1)):
            assert records(path, split_bytes=size) == ["ant", "bee"]

    def test_a_file_cut_short_fails_by_name(self, extension):
        whole = COMPRESS[extension](os.urandom(5000).hex("\n", 20).encode())
        for kept in (len(whole) // 2, len(whole) - 1):
            path = write(f"half{extension}", whole[:kept])
            assert f"{path} is cut short" in failure(path, skip_bad_records=5).message

    def test_plain_text_under_that_name_fails_by_name(self, extension):
        path = write(f"plain{extension}", "not compressed at all\n")
        assert path in failure(path).message


def test_undecodable_bytes_name_file_line_and_option():
    path = write("in.txt", b"fine\ncaf\xe9\n")
    for size in range(1, 12):
        message = failure(path, split_bytes=size).render()
        assert "in.txt:2" in message and "--encoding" in message and r"caf\xe9" in message
    assert records(path, encoding="latin-1") == ["fine", "café"]
    assert records(path, encoding_errors="replace") == ["fine", "caf\ufffd"]
    assert failure(path, input_format="files").place.line == 2
    assert failure(path, encoding="ascii").place.line == 2


def test_utf16_needs_its_flag():
    path = write("in.txt", "café\nb\n".encode("utf-16"))
    assert "--encoding" in failure(path).message
    assert records(path, encoding="utf-16") == ["café", "b"]


@pytest.mark.parametrize("split_bytes", [None, 100_000_000])
def test_a_line_over_the_limit_is_refused(split_bytes):
    with open("in.txt", "wb") as file:
        file.write(b"short\n")
        file.truncate(300 * 2**20)
    found = failure("in.txt", split_bytes=split_bytes)
    assert "longer than the limit of 256 MB" in found.message and found.place.line == 2


def test_a_whole_file_over_the_limit_is_refused():
    with open("in.bin", "wb") as file:
        file.truncate(5 * 2**30)
    assert "over the limit of 1 GB" in failure("in.bin", input_format="bytes").message


def test_whole_files():
    paths = [
        write("a.txt", b"\xef\xbb\xbfx\r\ny"),
        write("b.gz", gzip.compress(b"z\n")),
        write("c", ""),
    ]
    assert pairs_of(mr.Step(), paths, input_format="files", split_bytes=1) == list(
        zip(paths, ["x\ny", "z\n", ""], strict=True)
    )
    assert records(paths, input_format="bytes") == [b"\xef\xbb\xbfx\r\ny", b"z\n", b""]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(
    st.lists(json_values, max_size=8),
    st.integers(1, 60),
    st.sampled_from(["\n", "\r\n", "\n \n"]),
    st.booleans(),
)
def test_json_lines_round_trip(items, size, ending, escaped):
    path = write(
        "in.NDJSON", "".join(json.dumps(item, ensure_ascii=escaped) + ending for item in items)
    )
    assert repr(records(path, split_bytes=size)) == repr(items)


def test_json_lines_as_python_writes_them():
    items = [math.nan, 2**70, "\ud800"]
    assert repr(records(write("in.jsonl", "\n".join(map(json.dumps, items))))) == repr(items)


@pytest.mark.parametrize(
    "bad", ['{"a": 1} {"a": 2}', '{"a":\n1}', "{'a': 1}", "[" * 100_000], ids=lambda text: text[:9]
)
def test_a_line_that_is_not_one_json_value_is_an_error(bad):
    found = failure(write("in.jsonl", f"1\n\n{bad}\n"))
    assert "not valid JSON" in found.message and found.place.line == 3


@given(st.integers(0, 30), st.integers(1, 10), st.integers(300, 9000))
def test_parquet_rows_are_read_once_at_any_split_size(count, group, size):
    rows = [
        {"id": at, "tags": ["a"] * (at % 3), "note": None if at % 2 else "x"} for at in range(count)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet", row_group_size=group)
    assert records("in.parquet", split_bytes=size) == rows


def test_parquet_is_split_by_row_group_and_failures_name_the_row():
    pq.write_table(pa.table({"id": range(100)}), "in.parquet", row_group_size=25)
    summary = run_inline(mr.Step(), "in.parquet", "out", split_bytes=os.path.getsize("in.parquet"))
    assert summary.output_parts >= 4 and summary.input_records == 100
    assert (
        failure("in.parquet", mr.Step(lambda _, row: [(1, 1 / (row["id"] - 60))])).place.line == 61
    )
    assert (
        "bad.parquet cannot be read as Parquet" in failure(write("bad.parquet", "id\n1\n")).message
    )


def test_formats_mix_in_one_run():
    pq.write_table(pa.table({"a": [3]}), "c.parquet")
    paths = [
        write("a.jsonl", '{"a": 1}'),
        write("b.CSV.gz", gzip.compress(b"a\n2\n")),
        "c.parquet",
        write("d", "4"),
    ]
    assert records(paths) == [{"a": 1}, {"a": "2"}, {"a": 3}, "4"]


class TestListing:
    def sources(self, *arguments):
        return [source for source, _ in pairs_of(mr.Step(), list(arguments))]

    def test_markers_and_hidden_files_are_skipped_unless_named(self):
        for name in ("part-0", "_SUCCESS", ".part-0.crc", "_logs/a"):
            write(f"in/{name}", "x\n")
        assert self.sources("in") == self.sources("in/*") == self.sources("in/**") == ["in/part-0"]
        assert self.sources("in/_SUCCESS", "in/.part-0.crc") == ["in/_SUCCESS", "in/.part-0.crc"]

    def test_order_is_by_argument_then_path(self):
        for name in ("z", "in/b", "in/a/c", "in/[x]"):
            write(name, "x\n")
        assert self.sources("z", "in") == ["z", "in/[x]", "in/a/c", "in/b"]
        assert self.sources("in/[x]") == ["in/[x]"]

    def test_a_link_back_up_is_not_followed(self):
        write("in/a", "x\n")
        os.symlink(os.path.abspath("in"), "in/again")
        assert self.sources("in") == ["in/a"]

    @pytest.mark.parametrize("argument", ["missing", "*.nothing", "empty", "broken"])
    def test_an_input_that_gives_nothing_is_a_wrong_call(self, argument):
        os.makedirs("empty"), os.makedirs("broken"), os.symlink("gone", "broken/link")
        with pytest.raises(mr.UsageError, match=argument.replace("*", "")):
            self.sources(argument)

    @pytest.mark.parametrize("name", ["e.txt", "e.csv", "e.jsonl", "e.gz", "e.parquet"])
    def test_empty_files_succeed(self, name):
        step = mr.Step(lambda _, line: [(line, 1)], reducer=mr.sum, reducers=8, total_order=True)
        assert pairs_of(step, write(name, "")) == []
        assert pairs_of(step, [name, write("full", "a\n")]) == [("a", 1)]

    def test_small_files_are_packed_only_beyond_64(self):
        paths = [write(f"in/{at:03}", f"{at}\n") for at in range(200)]
        assert run_inline(mr.Step(), paths[:64], "few").tasks == 64
        assert run_inline(mr.Step(), paths, "many").tasks < 10
        assert records("in") == list(map(str, range(200)))

    def test_pipes(self):
        job = job_file(WORDCOUNT)
        assert cli("run", job, "-", input="a b a\n").stdout == "a\t2\nb\t1\n"
        assert cli("run", job, "/dev/stdin", input="a\n").stdout == "a\t1\n"
        os.mkfifo("pipe")
        with subprocess.Popen("echo c > pipe", shell=True):
            assert cli("run", job, "pipe").stdout == "c\t1\n"

    @pytest.mark.parametrize("content", ["z\n", "", "longer\n"])
    def test_a_file_changed_during_the_run_fails_it(self, content):
        def rewrite_second(source, line):
            os.utime(write("b", content), (0, 0))

        found = failure([write("a", "x\n"), write("b", "y\n")], mr.Step(rewrite_second))
        assert "changed while the job was running" in found.message


def test_zeros_after_a_gzip_file_are_padding():
    assert records(write("in.gz", gzip.compress(b"a\n") + bytes(512))) == ["a"]


def test_parquet_batches_are_sized_by_their_decoded_bytes():
    pq.write_table(pa.table({"text": ["x" * 100_000] * 200}), "in.parquet")
    step = mr.Step(mr.batch(lambda _, batch: [("rows", len(batch))]))
    sizes = [rows for _, rows in pairs_of(step, "in.parquet")]
    assert sum(sizes) == 200 and max(sizes) == 2


JSON_TEXTS = [
    b"a",
    "é€".encode(),
    b"\\n",
    b"\\ud800",
    b"\xe9",
    b"\xed\xa0\x80",
    b"\xc3\\u00a9",
    b"\r",
]


@given(
    st.lists(st.tuples(*[st.sampled_from(JSON_TEXTS)] * 2), min_size=1, max_size=2),
    st.sampled_from([b"\n", b"\r\n", b"\r", b" ", b"\n\n"]),
    st.sampled_from(["strict", "replace"]),
)
def test_json_from_bytes_is_json_from_text(fields, ending, errors):
    path = write("in.jsonl", ending.join(b'{"%s":"%s"}' % each for each in fields))

    def outcome():
        try:
            return records(path, encoding_errors=errors)
        except mr.JobFailed as error:
            return error.failure.message, error.failure.place

    found = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mapmill.formats.lines._json_records", lambda *_: None)
        assert outcome() == found
