"""`input_format=fn`: a reader of the user's own."""

import gzip
import io
import shutil
from contextlib import suppress
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from servers import KINDS
from support import cli, job_file, pairs_of, write

import mapmill as mr
from mapmill.client.api import _code_of
from mapmill.driver.code_bundle import source_files, write_bundle
from mapmill.driver.options import Options
from mapmill.job.loader import Imports, load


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


def one_object(source, stream):
    record = SimpleNamespace()
    for line in stream:
        record.n = int(line)
        yield record


def inverse(source, record):
    yield None, 1 / record.n


@pytest.mark.parametrize("limit", [None, 3])
def test_objects_are_mapped_before_the_function_resumes(limit):
    path = write("a.dat", "".join(f"{n}\n" for n in range(1, 8194)))
    expected = [1 / n for n in range(1, 8194)][:limit]
    assert records(path, one_object, inverse, limit=limit) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [("x", r"(?s)^input_format raised ValueError.*a.dat:5001\n"), ("0", r"a.dat:5001\n.*n=0")],
)
def test_an_error_among_objects_has_its_place(line, message):
    with pytest.raises(mr.JobFailed, match=message):
        records(write("a.dat", "1\n" * 5000 + f"{line}\n1\n"), one_object, inverse, max_attempts=1)


def test_a_bad_object_is_skipped():
    path = write("a.dat", "1\n0\n2\n")
    assert records(path, one_object, inverse, skip_bad_records=1) == [1, 0.5]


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
    result = mr.run(job, "a.dat", input_format=lambda source, stream: [stream.read(1).decode()])
    assert list(result.pairs()) == [("x", 1)]


@pytest.mark.parametrize("path", ["code/job.py", "code"])
def test_it_is_sent_to_other_machines_with_a_job_file(path, tmp_path):
    write("code/job.py", "def mapper(source, record): yield 'from the file', 1")
    code, _ = _code_of(path, lambda source, stream: ["from the call"], [], resumable=False)
    spec, bundle = write_bundle(Options().run_spec(code), source_files(code, []), str(tmp_path))
    shutil.rmtree("code"), shutil.unpack_archive(bundle, "worker")
    with Imports():
        job = load(spec.under(f"{tmp_path}/worker").code, str(tmp_path))
    assert list(job.steps[0].mapper("", "")) == [("from the file", 1)]
    assert job.input_format("", None) == ["from the call"]


@pytest.mark.slow
def test_with_a_job_file_on_a_server(servers, request, monkeypatch):
    user = servers(KINDS[0], request).user()
    monkeypatch.setenv("MAPMILL_SERVER", user.client.url)
    monkeypatch.setenv("MAPMILL_TOKEN", user.token)
    job, path = job_file("def mapper(source, word): yield word, 1"), write("a.dat", "x;y")
    result = mr.run(job, path, input_format=lambda _, file: file.read().split(b";"), on="server")
    assert list(result.pairs()) == [(b"x", 1), (b"y", 1)]
