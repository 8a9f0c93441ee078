"""`input_format=fn`: a reader of the user's own."""

import gzip
import io
import shutil
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from support import cli, job_file, pairs_of, write

import mapmill as mr


def numbers(source, stream):
    for line in io.TextIOWrapper(stream):
        yield {"source": source, "n": int(line)}


def records(path, reader=numbers, mapper=None, **options):
    return [v for _, v in pairs_of(mr.Job(mr.Step(mapper), input_format=reader), path, **options)]


def test_the_stream_is_unpacked():
    write("in/a.dat.gz", gzip.compress(b"1\n2\n")), write("in/b.csv", "3"), write("in/c", "")
    shutil.make_archive("all", "zip", "in")
    assert [(row["source"], row["n"]) for row in records(["in", "all.zip"], split_bytes=2)][:3] == [
        ("in/a.dat.gz", 1),
        ("in/a.dat.gz", 2),
        ("in/b.csv", 3),
    ]
    assert sorted(row["source"] for row in records("all.zip"))[0] == "all.zip/a.dat.gz"
    assert records("in/b.csv", input_format="lines") == ["3"]


def test_a_record_is_mapped_as_it_was_when_yielded():
    def reused(source, stream):
        row = {"seen": []}
        for _, element in ElementTree.iterparse(stream):
            if element.tag == "a":
                row["seen"].append(element.text)
                yield row
                yield element
                element.clear()

    def mapper(source, record):
        yield None, record["seen"] if isinstance(record, dict) else record.text

    path = write("a.xml", "<r><a>x</a><a>y</a></r>")
    assert records(path, reused, mapper) == [["x"], "x", ["x", "y"], "y"]


def test_a_batch_mapper():
    assert records(write("a", "1\n2"), mapper=mr.batch(lambda s, b: [(None, b["n"])])) == [1, 2]


def test_its_error_has_the_file_the_record_and_the_users_frames():
    with pytest.raises(mr.JobFailed) as failed:
        records(write("a.dat", "1\n" * 5000 + "x\n"), skip_bad_records=5, max_attempts=1)
    message = str(failed.value)
    assert message.startswith("input_format raised ValueError") and "a.dat:5001\n" in message
    assert "in numbers" in message and "mapmill/" not in message.replace(__file__, "")


def test_a_mappers_error_has_the_records_number():
    def mapper(source, row):
        yield None, 1 // row["n"]

    with pytest.raises(mr.JobFailed, match=r"a.dat:2\n  record: .*'n': 0"):
        records(write("a.dat", "1\n0\n1\n"), mapper=mapper, max_attempts=1)
    assert records("a.dat", mapper=mapper, skip_bad_records=1) == [1, 1]


def test_a_function_cannot_hide_a_damaged_file():
    def lenient(source, stream):
        with suppress(Exception):
            yield from stream

    with pytest.raises(mr.JobFailed, match="cut short"):
        records(write("a.gz", gzip.compress(b"1\n" * 100)[:-9]), lenient)


@pytest.mark.parametrize("result", [None, "text", {"a": 1}])
def test_a_function_must_give_records(result):
    with pytest.raises(mr.JobFailed, match="must yield its records"):
        records(write("a", "1"), lambda source, stream: result)


@pytest.mark.slow
def test_in_a_job_file_and_in_a_call():
    job = job_file("""
        import mapmill as mr

        def input_format(source, stream):
            yield from stream.read().decode().split(mr.param("between"))

        def mapper(source, word):
            yield word, 1
    """)
    arguments = job, write("a.dat", "x;y"), "--param", "between=;"
    assert cli("run", *arguments).stdout == "x\t1\ny\t1\n"
    assert "Nothing found" in cli("check", *arguments).stdout
    result = mr.run(mr.Step(), "a.dat", input_format=lambda source, stream: [stream.read()])
    assert list(result.pairs()) == [("a.dat", b"x;y")]
    with pytest.raises(mr.UsageError, match=r"set input_format in job\.py"):
        mr.run(job, "a.dat", input_format=numbers)
