"""Inputs named by URLs: on HTTP servers good and bad, on Azure, and elsewhere through fsspec."""

import gzip
import io
import os
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from coordinators import Cluster
from servers import KINDS
from support import cli, free_port, job_file, pairs_of, run_inline, tree, wait_until, write
from websites import Site

import mapmill as mr
from mapmill.spec.urls import Url
from mapmill.storage import web

LINES = [f"line {at}" for at in range(600)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
COPY = "def mapper(source, line): yield source, line"


def copy(source, record):
    yield source, record


def records(url, **options):
    return [record for _, record in pairs_of(mr.Step(copy), url, **options)]


def test_a_large_file_is_split_by_range(site):
    url = site.put("/a.txt", TEXT)
    assert pairs_of(mr.Step(copy), url, split_bytes=2000) == [(url, line) for line in LINES]
    starts = {int(headers["Range"][6:].partition("-")[0]) for _, headers in site.requests}
    assert max(starts) > len(TEXT) // 2


def test_only_the_columns_of_parquet_that_are_used_are_fetched(site):
    table = pa.table({"n": range(50), "noise": [os.urandom(20_000) for _ in range(50)]})
    pq.write_table(table, file := io.BytesIO())

    def mapper(source, row):
        yield row["n"], None

    url = site.put("/t.parquet?download=true", file.getvalue())
    assert [n for n, _ in pairs_of(mr.Step(mapper), url)] == list(range(50))
    assert site.sent_bytes < file.tell() // 2


SERVERS = {
    "ignores ranges": {"longest_range": 0},
    "caps ranges": {"longest_range": 1500},
    "no ETag": {"headers": {"ETag": None}},
    "weak ETag": {"headers": {"ETag": 'W/"1"'}},
    "no length": {"longest_range": 0, "headers": {"Content-Length": None}},
    "busy": {"statuses": [429, 503]},
    "cuts a range": {"cuts": [False, True]},
    "cuts a download": {"longest_range": 0, "cuts": [False, True]},
    "cuts with no length": {
        "longest_range": 0,
        "headers": {"Content-Length": None},
        "cuts": [False, True],
    },
    "calls everything HTML": {"headers": {"Content-Type": "text/html"}},
}


@pytest.mark.parametrize("habits", SERVERS.values(), ids=list(SERVERS))
def test_any_server_gives_the_same_records(site, habits):
    vars(site).update({k: list(v) if isinstance(v, list) else v for k, v in habits.items()})
    assert records(site.put("/a.txt", TEXT), split_bytes=3000) == LINES
    assert not site.cuts and not site.statuses


def test_a_server_that_ignores_ranges_is_not_asked_by_each_task(site):
    site.longest_range = 0
    assert records(site.put("/a.txt", TEXT), split_bytes=1000) == LINES
    assert len(site.requests) == 2


def test_a_server_may_stop_honouring_ranges(site):
    def mapper(source, line):
        site.longest_range = 0
        yield None, line

    pairs = pairs_of(mr.Step(mapper), site.put("/a.txt", TEXT), split_bytes=2000)
    assert [line for _, line in pairs] == LINES


def test_a_download_that_is_always_cut_short_fails(site, monkeypatch):
    monkeypatch.setattr(web, "_MAX_DOWNLOADS", 2)
    site.longest_range, site.cuts = 0, [True] * 9
    with pytest.raises(mr.JobFailed, match=r"a\.txt: the server's answer was cut short"):
        run_inline(mr.Step(copy), site.put("/a.txt", TEXT), "out")
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_content_encoding_is_unpacked_once(site, name):
    site.headers = {"Content-Encoding": "gzip"}
    assert records(site.put(f"/{name}", gzip.compress(TEXT))) == LINES


def test_copies_keep_their_order(site):
    site.longest_range = 0
    urls = [site.put(f"/{n}.txt", b"%d\n" % n) for n in range(12)]
    assert records(urls) == [str(n) for n in range(12)]


def test_a_limit_copies_only_the_files_that_it_reaches(site):
    site.longest_range = 0
    contents = [b"a\nb\n", b"", b"c\nd\n", b"e\n"]
    urls = [site.put(f"/{n}.txt.gz", gzip.compress(each)) for n, each in enumerate(contents)]
    assert records(urls, limit=3) == ["a", "b", "c"]
    copied = [path for path, headers in site.requests if "Range" not in headers]
    assert copied == ["/0.txt.gz", "/1.txt.gz", "/2.txt.gz"]


def test_the_query_is_not_part_of_the_name_but_chooses_the_file(site):
    urls = [site.put(f"/get.csv?id={n}&all=*", b"n\n%d\n" % n) for n in range(3)]
    empty = site.put("/an%20empty.txt", b"").replace("%20", " ")
    pairs = pairs_of(mr.Step(copy), [*urls, f"{empty}#top"])
    assert pairs == [(f"{site.url}/get.csv", {"n": str(n)}) for n in range(3)]


def test_a_redirect_is_followed_and_gets_no_password_on_another_server(site):
    with Site() as other:
        site.ask_for("me:p@ss/w")
        site.put("/b", other.put("/c?sig=1", TEXT))
        url = site.put("/a.txt", "/b").replace("//", "//me:p%40ss%2Fw@")
        assert records(url, split_bytes=2000) == LINES
        assert len(site.requests) == 2
        assert not any("Authorization" in headers for _, headers in other.requests)


def test_a_redirect_that_has_expired_is_followed_again(site):
    def mapper(source, line):
        site.files = {"/a.txt": "/new", "/new": TEXT}
        yield None, line

    url = site.put("/a.txt", site.put("/old", TEXT))
    assert [line for _, line in pairs_of(mr.Step(mapper), url, split_bytes=2000)] == LINES


@pytest.mark.parametrize("content, problem", [(TEXT.upper(), "changed"), (None, "has disappeared")])
def test_a_file_that_changes_fails_the_run(site, content, problem):
    def mapper(source, line):
        site.files["/a.txt"] = content
        yield None, line

    with pytest.raises(mr.JobFailed, match=rf"a\.txt {problem}"):
        run_inline(mr.Step(mapper), site.put("/a.txt", TEXT), "out", split_bytes=2000)
    assert os.listdir() == []


PAGE = b"\n<!DOCTYPE html><title>Sign in</title>"
REFUSED = {
    "missing": ("/a.csv", None, {}, "does not exist"),
    "glob": ("/*.csv", None, {}, "cannot be listed over HTTP"),
    "forbidden": ("/a.csv", TEXT, {"statuses": [403]}, "403 Forbidden; check its password"),
    "page": ("/a.csv", PAGE, {}, "is a web page"),
    "copied page": ("/", PAGE, {"longest_range": 0}, "is a web page"),
    "loop": ("/a.csv", "/a.csv?key=hunter2", {}, "redirects more than"),
    "to a file": ("/a.csv", "file:///a.csv", {}, "not HTTP"),
    "brotli": ("/a.csv", TEXT, {"headers": {"Content-Encoding": "br"}}, "Content-Encoding br"),
    "not gzip": ("/a.csv", TEXT, {"headers": {"Content-Encoding": "gzip"}}, "is not the gzip"),
}


@pytest.mark.parametrize("path, content, habits, message", REFUSED.values(), ids=list(REFUSED))
def test_a_refusal_says_why_and_shows_no_secret(site, path, content, habits, message):
    vars(site).update(habits)
    url = site.put(f"{path}?key=hunter2", content).replace("//", "//me:hunter2@")
    with pytest.raises((mr.UsageError, mr.JobFailed), match=message) as raised:
        run_inline(mr.Step(copy), url, "out")
    assert site.url + path in str(raised.value) and "hunter2" not in str(raised.value)
    assert os.listdir() == []


@pytest.mark.slow
def test_a_url_in_the_wrong_place_shows_no_secret(site):
    url, job = site.put("/a.txt?key=hunter2", b"a"), job_file(COPY)
    for arguments in (
        [url, job],
        [job, job, "--file", url],
        [job, job, "-o", url],
        [job, "--input", url],
    ):
        said = cli("run", *arguments, status=2).stderr
        assert f"{site.url}/a.txt" in said and "hunter2" not in said
    assert cli("run", job, "--input", f"named={url}").stdout == f"{site.url}/a.txt\ta\n"


def test_a_page_that_is_named_as_one_is_read(site):
    assert records(site.put("/a.html", PAGE), input_format="bytes") == [PAGE]


def test_a_host_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(web, "_FIRST_PATIENCE_S", 0)
    with pytest.raises(mr.UsageError, match=r"a\.txt: 127.0.0.1:\d+ does not answer"):
        records(f"http://127.0.0.1:{free_port()}/a.txt?key=1")


@pytest.mark.parametrize(
    "text, name",
    [
        ("https://token@h/a.csv?x=1#y", "https://h/a.csv"),
        ("https://me:pa/s?s@h:8/a.csv", "https://h:8/a.csv"),
        ("HTTP://h:80/a@b.csv", "http://h:80/a@b.csv"),
        ("http://[::1]:80/a@b.csv", "http://[::1]:80/a@b.csv"),
        ("sftp://me:secret@h/day-?/*.csv", "sftp://me@h/day-?/*.csv"),
        ("abfs://box@h/a.csv?sv=1&sig=2", "abfs://box@h/a.csv"),
        ("hf://datasets/a/b@v1/c.csv", "hf://datasets/a/b@v1/c.csv"),
    ],
)
def test_a_name_has_no_password_or_query(text, name):
    assert Url.parse(text).name == name


@pytest.mark.parametrize("longest_range", [0, 1 << 20], ids=["copied", "by range"])
def test_incremental_runs_reuse_only_what_is_unchanged(site, longest_range):
    def run(query, content):
        url = site.put(f"/a.txt?{query}", content)
        done = run_inline(mr.Step(copy), url, "out", incremental=True, overwrite=True)
        assert Path("out/part-00000.txt").read_bytes() == f"{site.url}/a.txt\t".encode() + content
        return done.reused_tasks

    site.longest_range = longest_range
    assert [run("sig=1", b"a\n"), run("sig=2", b"a\n"), run("sig=2", b"b\n")] == [0, 1, 0]
    site.headers = {"ETag": '"the same for every file"'}
    assert [run("id=1", b"c\n"), run("id=2", b"d\n")] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("longest_range", [0, 1 << 20], ids=["copied", "by range"])
def test_a_run_resumes_with_a_new_signature_and_keeps_no_secret(site, longest_range):
    job = """
        import os
        def mapper(source, line):
            assert line != "line 599" or os.path.exists("fixed")
            yield None, line
    """

    def run(signature, content, *more, status):
        url = site.put(f"/a.txt?sig={signature}", content).replace("//", "//me:hunter2@")
        options = ["--split-size", "2KB", "--workers", 1, "--report", "report.html", *more]
        return cli("run", job_file(job), url, "-o", "out", *options, status=status).stderr

    site.longest_range = longest_range
    site.ask_for("me:hunter2")
    said = run("hunter2", TEXT, status=1)
    assert "--resume" in said and "hunter2" not in said
    kept = tree(".") | tree(os.environ["XDG_CACHE_HOME"])
    assert any("journal" in name for name in kept)
    assert [name for name, content in kept.items() if b"hunter2" in content] == []
    write("fixed", "")
    assert "a.txt has changed" in run("2", TEXT.upper(), "--resume", status=2)
    assert "nothing to resume" not in run("2", TEXT, "--resume", status=0)
    assert b"".join(part for name, part in tree("out").items() if name != "_SUCCESS") == TEXT


@pytest.mark.slow
def test_mr_check_reads_a_url(site):
    cli("check", job_file(COPY), site.put("/a.txt?key=1", TEXT))
    assert len(site.requests) > 1


@pytest.mark.slow
def test_a_coordinator_reads_for_its_workers(site, start):
    url, cluster = site.put("/a.txt?key=1", TEXT), Cluster(start)
    coordinator = cluster.coordinator(job_file(COPY), url, "-o", "out.txt", "--split-size", "2KB")
    cluster.worker()
    coordinator.finish()
    assert Path("out.txt").read_text() == "".join(f"{site.url}/a.txt\t{line}\n" for line in LINES)

    site.requests.clear()
    cluster = Cluster(start)
    coordinator = cluster.coordinator("job.py", url, "-o", "changed.txt")
    wait_until(lambda: site.sent_bytes and site.requests)
    site.put("/a.txt?key=1", TEXT.upper())
    cluster.worker()
    assert "changed while the job was running" in coordinator.finish(1)


@pytest.mark.slow
def test_the_client_fetches_a_url_and_a_server_does_not(site, request, servers):
    user, url = servers(KINDS[0], request).user(), site.put("/a.txt?key=hunter2", TEXT)
    user.cli("run", job_file(COPY), url, "-o", "out.txt", "--on", "server")
    assert Path("out.txt").read_text() == "".join(f"{site.url}/a.txt\t{line}\n" for line in LINES)
    assert "hunter2" not in user.cli("files", "--json").stdout

    site.requests.clear()
    code = user.json("upload", "--code", "job.py")[0]["id"]
    for given in (url, {"file": url}, {"url": url}):
        assert user.http.post("/jobs", json={"code": code, "inputs": [given]}).status_code == 422
    assert site.requests == []


def test_a_store_with_no_versions_is_copied():
    memory = fsspec.filesystem("memory")
    memory.pipe({"/in/b.txt": b"b", "/in/a/a.txt": b"a", "/in/_log": b"no"})
    try:
        pairs = pairs_of(mr.Step(copy), "memory://in")
    finally:
        memory.rm("/in", recursive=True)
    assert pairs == [("memory://in/a/a.txt", "a"), ("memory://in/b.txt", "b")]


def test_partition_folders_become_columns():
    pq.write_table(pa.table({"n": [1]}), file := io.BytesIO())
    (memory := fsspec.filesystem("memory")).pipe("/t/day=1/a.parquet", file.getvalue())
    try:
        assert records("memory://t") == [{"n": 1, "day": "1"}]
    finally:
        memory.rm("/t", recursive=True)


def test_a_limit_fetches_little_of_a_large_file(site):
    assert records(site.put("/a.txt?key=1", TEXT * 10_000), limit=3) == LINES[:3]
    assert site.sent_bytes < len(TEXT) * 4000


def test_a_file_url_is_a_path_that_the_output_may_not_replace():
    url = Path(write("my data/a.txt", "a")).absolute().as_uri()
    assert records(url) == ["a"]
    with pytest.raises(mr.UsageError, match="input"):
        run_inline(mr.Step(copy), url, "my data/a.txt", overwrite=True)


@pytest.mark.parametrize(
    "url, message",
    [
        ("gs://b/x", "pip install gcsfs"),
        ("hf://datasets/a/b", "pip install huggingface_hub"),
        ("nope://me:secret@b/x", "input nope://me@b/x: fsspec knows no nope://"),
        ("s3a://b/x", "write s3://"),
        ("zip://*.csv::memory://a.zip", "chained"),
        ("http://", "not a valid URL"),
    ],
)
def test_a_url_that_cannot_be_read_says_what_to_do(url, message, monkeypatch):
    for package in ("gcsfs", "huggingface_hub", "s3fs"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(mr.UsageError, match=message):
        records(url)


def test_without_the_extra_http_works_and_the_rest_ask_for_it(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.delitem(sys.modules, "mapmill.storage.filesystems", raising=False)
    monkeypatch.delattr("mapmill.storage.filesystems", raising=False)
    assert records(site.put("/a.txt", b"a")) == ["a"]
    with pytest.raises(mr.UsageError, match=r"pip install 'mapmill\[remote\]'"):
        records("memory://a")


@pytest.mark.slow
def test_azure_folders_and_globs_follow_the_rules_for_files(container):
    for name in ("in/b.txt", "in/a 1/c.txt", "in/_SUCCESS", "in/.hidden/d.txt", "inner/e.txt"):
        container.put(name, name.encode())
    assert records(f"{container.url}/in") == ["in/a 1/c.txt", "in/b.txt"]
    assert records(f"{container.url}/in*/?.txt") == ["in/b.txt", "inner/e.txt"]
    assert records(f"{container.url}/**/c.tx?") == ["in/a 1/c.txt"]
    assert records(f"{container.url}/in/_SUCCESS") == ["in/_SUCCESS"]
    assert len(records(container.url)) == 3
    container.put("table/_delta_log/0.json", b"{}"), container.put("table/a.parquet", b"")
    for name, message in {
        "none": "matches no",
        "in/b.txt?": "matches no",
        "table": "Delta",
    }.items():
        with pytest.raises(mr.UsageError, match=message):
            records(f"{container.url}/{name}")


@pytest.mark.slow
def test_azure_blobs_are_split_by_range_and_may_not_change(container):
    url = container.put("a.txt", TEXT)
    cli("run", job_file(COPY), url, "-o", "out.txt", "--split-size", "2KB", "--workers", 1)
    assert Path("out.txt").read_text() == "".join(f"{url}\t{line}\n" for line in LINES)

    def mapper(source, line):
        if line == LINES[0]:
            container.put("a.txt", TEXT.upper())
        yield None, line

    with pytest.raises(mr.JobFailed, match=r"a\.txt changed while the job was running"):
        run_inline(mr.Step(mapper), url, "out", split_bytes=2000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_an_azure_blob_with_a_content_encoding_is_unpacked_once(container, name):
    from azure.storage.blob import ContentSettings

    settings = ContentSettings(content_encoding="gzip")
    assert records(container.put(name, gzip.compress(TEXT), content_settings=settings)) == LINES


@pytest.mark.slow
def test_an_encoded_azure_blob_may_take_several_requests(container):
    from azure.storage.blob import ContentSettings

    content, settings = bytes(33 << 20), ContentSettings(content_encoding="gzip")
    url = container.put("a.bin", gzip.compress(content, 0), content_settings=settings)
    job = mr.Step(lambda source, data: [(None, data == content)])
    assert pairs_of(job, url, input_format="bytes") == [(None, True)]


@pytest.mark.slow
def test_a_passing_azure_error_is_retried(container, monkeypatch):
    from adlfs import AzureBlobFileSystem
    from azure.core.exceptions import ServiceResponseError

    errors, info = [ServiceResponseError("hung up")], AzureBlobFileSystem.invalidate_cache

    def failing(*arguments):
        if errors:
            raise errors.pop()
        return info(*arguments)

    monkeypatch.setattr(AzureBlobFileSystem, "invalidate_cache", failing)
    assert records(container.put("a.txt", TEXT)) == LINES and not errors
