"""tar and zip archives are read member by member."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import stat
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import WORDCOUNT, cli, job_file, pairs_of, run_inline, write
from test_compression import COMPRESS
from test_reading_lines import failure, records

import mapmill as mr


def encoded(content):
    return content if isinstance(content, bytes) else content.encode()


def tar_of(members):
    """A member's content may also be a tuple of its type and its link's target."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (header.type, header.linkname), content = content, ""
            header.size = len(encoded(content))
            archive.addfile(header, io.BytesIO(encoded(content)))
    return file.getvalue()


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members.items():
            if isinstance(content, tuple):
                name = zipfile.ZipInfo(name + "/" * (content[0] == tarfile.DIRTYPE))
                name.external_attr, content = stat.S_IFLNK << 16, content[1]
            archive.writestr(name, content)
    return file.getvalue()


def parquet_of(numbers):
    pq.write_table(pa.table({"a": numbers}), file := io.BytesIO())
    return file.getvalue()


PACK = {
    "tar": tar_of,
    "tar.gz": lambda members: gzip.compress(tar_of(members)),
    "TGZ": lambda members: gzip.compress(tar_of(members)),
    "tar.bz2": lambda members: bz2.compress(tar_of(members)),
    "tbz2": lambda members: bz2.compress(tar_of(members)),
    "tar.xz": lambda members: lzma.compress(tar_of(members)),
    "txz": lambda members: lzma.compress(tar_of(members)),
    "tar.zst": lambda members: COMPRESS["zstd"](tar_of(members)),
    "tzst": lambda members: COMPRESS["zstd"](tar_of(members)),
    "zip": zip_of,
    "stored.zip": lambda members: zip_of(members, zipfile.ZIP_STORED),
    "bzip2.zip": lambda members: zip_of(members, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda members: zip_of(members, zipfile.ZIP_LZMA),
}
LONG_NAME = "é" * 120 + ".txt"
MIXED = {
    "./d/a.txt": "\ufeffone\r\ntwo",
    "b.jsonl.gz": gzip.compress(b'{"a": 1}\n'),
    "empty.txt": "",
    "c.csv": 'a;b\n2;"x\ny"\n3;z\n',
    "_day=1/d.parquet": parquet_of([4, 5]),
    LONG_NAME: "last\n",
}
MIXED_PAIRS = [
    ("d/a.txt", "one"),
    ("d/a.txt", "two"),
    ("b.jsonl.gz", {"a": 1}),
    ("c.csv", {"a": "2", "b": "x\ny"}),
    ("c.csv", {"a": "3", "b": "z"}),
    ("_day=1/d.parquet", {"a": 4, "_day": "1"}),
    ("_day=1/d.parquet", {"a": 5, "_day": "1"}),
    (LONG_NAME, "last"),
]


@pytest.fixture(params=["tar.gz", "zip"])
def pack(request):
    return lambda members: write(f"x.{request.param}", PACK[request.param](members))


@pytest.fixture(params=[None, 5], ids=["whole", "cut"])
def size(request):
    return request.param


def within(path, pairs):
    return [(f"{path}/{name}", record) for name, record in pairs]


@pytest.mark.parametrize("ending", PACK)
def test_each_member_has_its_own_name_and_format(ending, size):
    path = write(f"x.{ending}", PACK[ending](MIXED))
    assert pairs_of(mr.Step(), path, split_bytes=size) == within(path, MIXED_PAIRS)


@pytest.mark.slow
def test_on_s3(bucket, size):
    for ending in ("tar.gz", "zip"):
        bucket.put(f"x.{ending}", PACK[ending](MIXED))
        path = f"{bucket.url}/x.{ending}"
        assert pairs_of(mr.Step(), path, split_bytes=size) == within(path, MIXED_PAIRS)


@pytest.mark.slow
def test_on_a_server_and_from_the_cache(servers, request):
    path = write("x.zip", zip_of({"a.txt": "a b\n" * 50, "b.txt.gz": gzip.compress(b"b\n")}))
    call, expected = ["run", job_file(WORDCOUNT), path], "a\t50\nb\t51\n"
    user = servers("embedded", request).user()
    assert user.cli(*call, "--on", "server", "--split-size", "64").stdout == expected
    assert cli(*call, "--incremental").stdout == cli(*call, "--incremental").stdout == expected
    whole = cli(*call, "--incremental", "--input-format", "bytes", "-o", "out.pairs", "--json")
    assert json.loads(whole.stdout)["input_records"] == 2


def test_a_large_archive_gives_several_tasks_and_small_members_share_one(pack):
    members = {f"{at}.txt": os.urandom(50).hex() for at in range(100)}
    members["large.txt"] = os.urandom(50_000).hex("\n", 50)
    path = pack(members)
    assert 8 <= run_inline(mr.Step(), path, "out", split_bytes=20_000).tasks <= 14
    assert records(path, split_bytes=20_000) == "\n".join(members.values()).split()


@pytest.mark.parametrize("name", ["b.txt", "b.csv"])
def test_a_failure_names_member_and_line(pack, size, name):
    path = pack({"a.txt": "1\n2\n", name: "n\n4\n5\n6\nboom\n7\n"})
    step = mr.Step(lambda _, record: [(1, 1 / ("boom" not in str(record)))])
    place = failure(path, step, split_bytes=size).place
    assert (place.source, place.line, place.text) == (f"{path}/{name}", 5, "boom")


def test_bad_records_can_be_skipped(pack, size):
    path = pack({"a.jsonl": "1\n", "b.jsonl": "2\n{\n3\n"})
    assert run_inline(mr.Step(), path, "out", skip_bad_records=1, split_bytes=size)
    rejected = json.loads(Path("out/_rejected.jsonl").read_text())
    assert (rejected["source"], rejected["line"]) == (f"{path}/b.jsonl", 2)


def test_batch_mappers_and_encodings(pack, size):
    path = pack({"a.txt": "é\nb\n".encode("cp1252"), "b.parquet": parquet_of([1])})
    step = mr.Step(mr.batch(lambda source, batch: [(source, batch.column(0))]))
    expected = within(path, [("a.txt", "é"), ("a.txt", "b"), ("b.parquet", 1)])
    assert pairs_of(step, path, split_bytes=size, encoding="cp1252") == expected


def test_a_command_is_told_each_member_s_name(pack):
    path = pack({"a.txt": "1\n2", "b.txt.gz": gzip.compress(b"3\n")})
    printed = cli("run", "--mapper", "awk '{ print ENVIRON[\"map_input_file\"], $0 }'", path).stdout
    lines = [line.rpartition("/")[2].strip() for line in printed.splitlines()]
    assert lines == ["a.txt 1", "a.txt 2", "b.txt.gz 3"] and f"{path}/a.txt" in printed


def test_check_and_debug_read_members():
    path = write("x.zip", zip_of({"a.txt": "a b\n", "b.jsonl": '{"n": 1}\n{"n": 0}\n'}))
    cli("check", job_file(WORDCOUNT), write("y.tar", tar_of({"a.txt": "a b\n"})))
    code = "def mapper(source, row):\n    if '.jsonl' in source:\n        yield 1, 1 / row.pop('n')"
    assert "x.zip/b.jsonl:2" in cli("run", job_file(code), path, "-o", "out", status=1).stderr
    assert "{'n': 0}" in cli("debug", status=1).stderr


def test_a_format_that_is_set_is_that_of_every_member(pack, size):
    inner = zip_of({"c": "c"})
    members = {"README": "a\r\n", "b.csv.gz": gzip.compress(b"b")}
    path = pack(members)
    assert records(path, input_format="files", split_bytes=size) == ["a\n", "b"]
    path = pack({**members, "c.zip": inner, "d": ""})
    assert records(path, input_format="bytes", split_bytes=size) == [b"a\r\n", b"b", inner, b""]
    assert records(pack({"a.json": "[1]\n"}), input_format="jsonl", split_bytes=size) == [[1]]


def test_hidden_names_folders_and_links_are_skipped(pack):
    members = dict.fromkeys(("._a", "__MACOSX/a", "d/_SUCCESS", "./.git/config"), b"\x00\xff")
    members |= {"d": (tarfile.DIRTYPE, ""), "d/a": "a\n", "../up": "b\n", "/root": "c\n"}
    members |= {"d/soft": (tarfile.SYMTYPE, "a"), "hard": (tarfile.LNKTYPE, "d/a")}
    members |= {"latest": (tarfile.SYMTYPE, "d"), "via": (tarfile.SYMTYPE, "latest/soft")}
    path = pack(members)
    assert pairs_of(mr.Step(), path) == within(path, [("d/a", "a"), ("../up", "b"), ("root", "c")])


@pytest.mark.parametrize(
    "members, words",
    [
        ({"README.md": "{", "a.jsonl": "1\n"}, r"README.md.*unpack it.*\*\.jsonl"),
        ({"a.jsonl": "1\n", "LICENSE": "{"}, "LICENSE"),
        ({"t/a.parquet": parquet_of([1]), "t/_delta_log/0.json": "{}"}, "Delta"),
        ({"t/.hoodie/hoodie.properties": "", "t/a.parquet": parquet_of([1])}, "Hudi"),
        ({"data/a.parquet": parquet_of([1]), "metadata/v1.metadata.json": "{}"}, "Iceberg"),
        ({"_out/a.txt": "a\n"}, "holds no files"),
        ({"a.txt": (tarfile.SYMTYPE, "../b.txt")}, "outside the archive"),
        ({".blobs/1": "a\n", "a.txt": (tarfile.SYMTYPE, ".blobs/1")}, "hidden name"),
        ({"d/a.txt": (tarfile.SYMTYPE, "../blobs/1"), "b.txt": "b"}, "blobs/1, which is missing"),
        ({"a.txt": "old\n", "./a.txt": "new\n"}, "holds a.txt twice"),
        ({"a.tgz": PACK["TGZ"]({"a": "a"})}, "a.tgz is an archive in an archive"),
        ({"a.lz4": "x"}, "lz4, which is unsupported"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(pack, size, members, words):
    step = mr.Step(lambda _, record: [(1, 1 / (record != "{"))])
    with pytest.raises(mr.UsageError, match=words):
        pairs_of(step, pack(members), split_bytes=size)


def test_pairs_are_unpickled_only_on_request(pack, size, monkeypatch):
    run_inline(mr.Step(lambda _, line: [(line, {1, 2})]), write("in", "a\n"), "out.pairs")
    path = pack({"out.pairs": Path("out.pairs").read_bytes()})
    assert pairs_of(mr.Step(), path, input_format="pairs", split_bytes=size) == [("a", {1, 2})]
    monkeypatch.delattr(pickle, "loads")
    with pytest.raises(mr.UsageError, match=r"out\.pairs holds pickles"):
        run_inline(mr.Step(), path, "again", split_bytes=size)


def test_a_binary_member_is_refused_by_name(pack, size):
    path = pack({"a.txt": gzip.compress(b"a\n")})
    assert f"{path}/a.txt is gzip-compressed data" in failure(path, split_bytes=size).message


def test_empty_archives_have_no_records(pack, size):
    for members in ({}, {"d": (tarfile.DIRTYPE, "")}, {"out/_SUCCESS": ""}):
        assert records(path := pack(members), split_bytes=size) == []
    assert records(write(path, ""), split_bytes=size) == []


TWO = {"a.txt": "a\n" * 300, "b.txt": "b\n" * 300}


@pytest.mark.parametrize("kept", [100, 512, 700, 1112, 1300, 1536, 1600, 2048, 3072])
def test_a_tar_cut_short_anywhere_fails(kept):
    for path in (
        write("x.tar", tar_of(TWO)[:kept]),
        write("x.tgz", gzip.compress(tar_of(TWO)[:kept])),
    ):
        assert f"{path} is cut short" in failure(path, skip_bad_records=999).message


def test_a_damaged_tar_fails():
    whole = tar_of(TWO)
    for damaged in (
        whole[:1540] + b"?" + whole[1541:],
        whole[:1536] + bytes(512) + whole[2048:],
        whole + b"trailing text",
    ):
        assert "x.tar is cut short, damaged" in failure(write("x.tar", damaged)).message
    wrong_checksum = gzip.compress(whole)[:-8] + bytes(8)
    assert "damaged" in failure(write("x.tgz", wrong_checksum)).message


def test_tars_laid_end_to_end_are_all_read():
    assert records(write("x.tar", tar_of({"a": "a"}) + tar_of({"b": "b"}))) == ["a", "b"]


def test_a_damaged_zip_fails():
    whole = zip_of(TWO, zipfile.ZIP_STORED)
    for damaged in (whole[:-30], whole[:700], whole.replace(b"b\nb", b"b\nc", 1), whole + whole):
        assert "x.zip is cut short, damaged" in failure(write("x.zip", damaged)).message


@pytest.mark.parametrize("at, value, words", [(8, 1, "is encrypted"), (10, 9, "Deflate64")])
def test_a_zip_member_that_cannot_be_opened(at, value, words):
    data = bytearray(zip_of({"a.txt": "a\n"}))
    data[data.index(b"PK\1\2") + at] = value
    message = failure(write("x.zip", bytes(data))).message
    assert message.startswith("x.zip/a.txt") and words in message


def test_names_as_other_systems_write_them():
    data = zip_of({"d\\XX.txt": "a"}).replace(b"XX", "é".encode())
    assert pairs_of(mr.Step(), write("x.zip", data)) == [("x.zip/d/é.txt", "a")]
    path = write("x.tar", tar_of({"caf\udce9": "a"}))
    assert [source[:9] for source, _ in pairs_of(mr.Step(), path, split_bytes=5)] == ["x.tar/caf"]


def test_an_archive_under_another_s_name_is_told_what_it_is():
    assert "is a zip archive, not a tar" in failure(write("x.tar", zip_of(TWO))).message
    assert "is a tar archive, not gzip" in failure(write("x.tgz", tar_of(TWO))).message
    assert "is a tar archive, not a zip" in failure(write("x.zip", tar_of(TWO))).message
