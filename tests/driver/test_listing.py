"""Which files an input argument names, on disk and on S3."""

import os
import re
import shlex

import pytest
from support import pairs_of, write

import mapmill as mr

UUID = "0b1e6f52-9c4d-4c0e-8a57-3d2f7e6a9b10"
TABLE_LOGS = [
    ("Delta", "_delta_log/00000000000000000000.json"),
    ("Hudi", ".hoodie/hoodie.properties"),
    ("Iceberg", "metadata/v3.metadata.json"),
    ("Iceberg", f"metadata/00002-{UUID}.gz.metadata.json"),
]


class Files:
    """Files under one root, which is the current folder or a bucket."""

    def __init__(self, root, put):
        self.root, self._put = root, put

    def add(self, *names):
        for name in names:
            self._put(name, b"1\n")

    def read(self, *arguments, **options):
        pairs = pairs_of(mr.Step(), [self.root + each for each in arguments], **options)
        return [source.removeprefix(self.root) for source, _ in pairs]


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def files(request):
    if request.param == "disk":
        return Files("", write)
    bucket = request.getfixturevalue("bucket")
    return Files(f"{bucket.url}/", bucket.put)


def test_partition_folders_are_data_and_markers_are_not(files):
    data = ["in/_day=1/_hour=2/a.jsonl", "in/day=__HIVE_DEFAULT_PARTITION__/b.jsonl"]
    files.add(*data, "in/_temporary/c.jsonl", "in/_day=1/_SUCCESS", "in/_n=1.jsonl.rejected.jsonl")
    for argument in ("in", "in/", "in/*", "in/**", "in/**/*.jsonl"):
        assert files.read(argument) == data


@pytest.mark.parametrize(
    "pattern, expected",
    [
        ("in/*.txt", ["in/a.txt"]),
        ("*/*/b.txt", ["in/x/b.txt"]),
        ("in/**/?.txt", ["in/a.txt", "in/x/b.txt", "in/x/y/c.txt"]),
        ("in/**/y", ["in/x/y/c.txt"]),
        ("in/[w-z]/", ["in/x/b.txt", "in/x/y/c.txt"]),
        ("in/_*", ["in/_d.txt"]),
        ("in/*/_e/*", ["in/x/_e/f.txt"]),
    ],
)
def test_globs(files, pattern, expected):
    files.add("in/a.txt", "in/x/b.txt", "in/x/y/c.txt", "in/_d.txt", "in/x/_e/f.txt")
    assert files.read(pattern) == expected


@pytest.mark.parametrize("kind, log", TABLE_LOGS)
def test_a_table_is_refused_by_name(files, kind, log):
    part = "lake/t/data/day=1/a.jsonl" if kind == "Iceberg" else "lake/t/day=1/a.jsonl"
    files.add(f"lake/t/{log}", part, "lake/plain/b.jsonl")
    partition = [] if kind == "Hudi" else [os.path.dirname(part)]
    for argument in ("lake", "lake/t", "lake/t/**/*.jsonl", "lake/*", *partition):
        with pytest.raises(mr.UsageError, match=f"{kind} format.* deleted"):
            files.read(argument)
    assert files.read(part, "lake/p*") == [part, "lake/plain/b.jsonl"]


def test_a_partition_of_a_hudi_table_is_refused(files):
    files.add("t/2026/01/.hoodie_partition_metadata", "t/2026/01/a.jsonl")
    with pytest.raises(mr.UsageError, match="Hudi"):
        files.read("t/2026")


@pytest.mark.parametrize("stray", ["README.md", "LICENSE", "LICENSE.txt", "x/info.json", "a.png"])
def test_a_folder_with_files_that_are_not_data_is_refused_with_a_glob_that_works(files, stray):
    files.add(f"sets/one/{stray}", "sets/one/data/a.jsonl", "sets/one/b.ndjson")
    for argument in ("sets/one", "sets/*"):
        with pytest.raises(mr.UsageError, match=re.escape(stray)) as refusal:
            files.read(argument)
        globs = shlex.split(str(refusal.value).partition("such as ")[2])
        found = files.read(*(glob.removeprefix(files.root) for glob in globs))
        assert found == ["sets/one/data/a.jsonl", "sets/one/b.ndjson"]
    assert len(files.read("sets/one/**")) == len(files.read("sets", input_format="files")) == 3


@pytest.mark.parametrize("data", ["a.jsonl", "a.tar.gz", "a.zip"])
def test_the_glob_works_for_archives_and_a_folder_with_brackets(files, data):
    files.add("set [1]/README.md", f"set [1]/{data}")
    with pytest.raises(mr.UsageError, match="README") as refusal:
        files.read("set [1]")
    [glob] = shlex.split(str(refusal.value).partition("such as ")[2])
    assert glob == f"{files.root}set [[]1]/**/*{data[1:]}"
    if data == "a.jsonl":
        assert files.read(glob.removeprefix(files.root)) == ["set [1]/a.jsonl"]


def test_text_and_logs_may_stand_beside_records_and_anything_beside_text(files):
    files.add("a/1.jsonl", "a/2.txt", "a/3.log", "a/4.log.1", "a/part-00000", "b/README", "b/1.txt")
    assert len(files.read("a", "b")) == 7


def test_a_job_that_reads_whole_files_takes_any_folder():
    write("in/README.md", "read me"), write("in/a.csv", "n\n1\n")
    job = mr.Job(mr.Step(), input_format="files")
    assert [text for _, text in pairs_of(job, "in")] == ["read me", "n\n1\n"]


@pytest.mark.parametrize("argument", ["in", "in/*", "in/**", "in/**/*.txt"])
def test_a_file_is_read_once_however_many_links_lead_to_it(argument):
    files = Files("", write)
    files.add("in/2026/a.txt", "outside/b.txt", "beside.txt")
    links = {
        "0-latest": "2026",
        "0.txt": "2026/a.txt",
        "x": "../outside",
        "y": "../outside",
        "up": "..",
        "here": ".",
        "2026/back": "..",
        "x/in": "../in",
        "itself": "itself",
    }
    for name, target in links.items():
        os.symlink(target, f"in/{name}")
    os.link("in/2026/a.txt", "in/2026/hard.txt")
    assert files.read(argument) == ["in/2026/a.txt", "in/x/b.txt"]


def test_a_file_named_by_two_inputs_is_read_twice():
    files = Files("", write)
    files.add("in/a")
    assert files.read("in", "in/a") == ["in/a", "in/a"]
