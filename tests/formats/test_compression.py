"""Every byte of a compressed file is read, or the job fails."""

import bz2
import gzip
import lzma
import os
import random
import sys
import zlib
from pydoc_data.topics import topics
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import pairs_of, run_inline, tree, write
from test_reading_lines import failure, records

import mapmill as mr
from mapmill.formats.compression import compressor, decompress
from mapmill.spec.errors import TaskError, UsageError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ENGLISH = "".join(topics.values())
COMPRESS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
}
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x03\0\0\0abc"


def unpacked(data, compression, read_bytes=1 << 20, chunk_bytes=1 << 20):
    chunks = [data[at : at + read_bytes] for at in range(0, len(data), read_bytes)]
    return list(decompress(chunks, compression, "in", chunk_bytes))


@given(
    st.sampled_from(list(COMPRESS)),
    st.lists(st.tuples(st.binary(max_size=9), st.integers(0, 300), st.integers(0, 9)), max_size=4),
    st.integers(1, 200),
    st.integers(1, 200),
)
def test_streams_and_padding_at_any_size(compression, streams, read_bytes, chunk_bytes):
    compress = COMPRESS[compression]
    data = b"".join(compress(text * times) + bytes(4 * zeros) for text, times, zeros in streams)
    chunks = unpacked(data, compression, read_bytes, chunk_bytes)
    assert b"".join(chunks) == b"".join(text * times for text, times, _ in streams)
    assert all(len(chunk) == chunk_bytes for chunk in chunks[:-1])


@pytest.mark.parametrize("compression", COMPRESS)
class TestALaterStream:
    def streams(self, compression):
        return COMPRESS[compression](b"first\n"), COMPRESS[compression](b"second\n" * 9)

    def test_cut_short_anywhere(self, compression):
        first, second = self.streams(compression)
        for kept in range(1, len(second)):
            with pytest.raises(TaskError, match=r"cut short.*after 1 complete stream"):
                unpacked(first + bytes(4) + second[:kept], compression)

    def test_damaged_anywhere(self, compression):
        first, second = self.streams(compression)
        for at in range(len(second)):
            damaged = second[:at] + bytes([second[at] ^ 0x41]) + second[at + 1 :]
            try:
                found = unpacked(first + damaged, compression)
            except TaskError:
                continue
            assert found == [b"first\n" + b"second\n" * 9]

    @pytest.mark.parametrize("garbage", [b"\n", b"appended text\n" * 9, bytes(8) + b"\xff"])
    def test_that_is_garbage(self, compression, garbage):
        with pytest.raises(TaskError, match="damaged"):
            unpacked(self.streams(compression)[0] + garbage, compression)


@pytest.mark.parametrize("compression", COMPRESS)
def test_a_file_of_zeros_is_not_padding(compression):
    with pytest.raises(TaskError, match="damaged"):
        unpacked(bytes(4096), compression)


def test_xz_cut_short_in_its_padding():
    assert "padding" in failure(write("in.xz", lzma.compress(b"a\n") + bytes(3))).message


@pytest.mark.parametrize(
    "ending, compression",
    [("xz", "xz"), ("zstd", "zstd"), ("ZST", "zstd"), ("deflate", "deflate"), ("gzip", "gzip")],
)
def test_the_name_chooses_compression_and_format(ending, compression):
    compress = COMPRESS[compression]
    path = write(f"in.jsonl.{ending}", compress(b"1\n2") + bytes(4) + compress(b"0\n3\n"))
    assert records(path) == records(path, split_bytes=2) == [1, 20, 3]


def test_zstd_skippable_frames():
    frame = SKIPPABLE_FRAME + zstd.compress(b"a\n")
    assert records(write("in.zst", frame + frame + SKIPPABLE_FRAME)) == ["a", "a"]
    assert "cut short" in failure(write("in.zst", frame + SKIPPABLE_FRAME[:-1])).message


def test_zstd_with_a_window_of_2_gb():
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = stream.compress(b"a\nb\n") + stream.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(data)
    assert records(write("in.zst", data)) == ["a", "b"]


def test_a_file_under_another_compression_s_name_is_told_what_it_is():
    message = failure(write("in.gz", zstd.compress(random.randbytes(99)))).message
    assert "in.gz is zstd-compressed data, not gzip" in message and ".zst" in message


@pytest.mark.parametrize("ending", ["snappy", "lz4", "LZO"])
def test_unsupported_compression_is_refused_before_any_work(ending):
    inputs = [write("a.txt", "a\n"), write(f"b.csv.{ending}", b"\0\1")]
    with pytest.raises(mr.UsageError, match=f"{ending.lower()}, which is unsupported"):
        pairs_of(mr.Step(lambda *_: os.mkdir("mapped")), inputs)
    assert not os.path.exists("mapped")
    assert records(inputs, input_format="bytes") == [b"a\n", b"\0\1"]


@pytest.mark.parametrize("name", ["x.snappy.parquet", "x.lz4.parquet", "x.parquet.snappy"])
def test_parquet_named_after_its_inner_compression(name):
    pq.write_table(pa.table({"a": [1]}), name)
    assert records(name) == [{"a": 1}]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("compression", "highest"), [("gzip", 9), ("zstd", 19)])
def test_a_higher_level_gives_the_same_in_fewer_bytes(format, compression, highest):
    lines = write("in.txt", ENGLISH[:50_000])
    step, sizes, contents = mr.Step(lambda _, line: [(None, {"line": line})]), [], []
    for level in (1, highest):
        options = {"output_format": format, "compression": compression, "compression_level": level}
        run_inline(step, lines, level, **options)
        [data] = [data for name, data in tree(str(level)).items() if name.startswith("part")]
        sizes.append(len(data))
        if format == "parquet":
            contents.append(pq.read_table(pa.BufferReader(data)))
        else:
            contents.append((gzip if compression == "gzip" else zstd).decompress(data))
    assert sizes[1] < sizes[0] and contents[0] == contents[1] and len(contents[0]) >= 900


def gzipped(pieces, level=None):
    stream = compressor("gzip", level)
    return b"".join([*(stream.compress(memoryview(piece)) for piece in pieces), stream.flush()])


@given(st.lists(st.binary(max_size=30), max_size=5))
def test_gzip_output_does_not_depend_on_how_it_was_batched(pieces):
    with mock.patch("mapmill.formats.compression._STREAM_BYTES", 8):
        assert gzipped(pieces) == gzipped([b"".join(pieces)])
        assert gzip.decompress(gzipped(pieces)) == b"".join(pieces)


def test_empty_gzip_output_is_a_gzip_file():
    assert zlib.decompress(gzipped([]), wbits=31) == b""


def test_gzip_output_is_one_stream_from_level_3():
    assert zlib.decompress(gzipped([bytes(3_000_000)], 3), wbits=31) == bytes(3_000_000)


def test_default_gzip_of_english_is_at_most_15_percent_larger_than_zlibs():
    english = ENGLISH.encode()
    assert len(gzipped([english])) <= 1.15 * len(gzip.compress(english, 6))


@pytest.mark.parametrize(
    ("output", "level", "said"),
    [
        ("out.txt.gz", 10, "for gzip must be a whole number from 1 to 9, not 10"),
        ("out.txt.gz", 0, "from 1 to 9, not 0"),
        ("out.txt.zst", 20, "for zstd must be a whole number from 1 to 19"),
        ("out.txt.zst", "3", "from 1 to 19, not '3'"),
        ("out.parquet", 3, "--compress-level goes with --compress"),
    ],
)
def test_a_level_out_of_range_is_refused(output, level, said):
    with pytest.raises(UsageError, match=said):
        mr.run("job.py", "in.txt", output, compress_level=level)
