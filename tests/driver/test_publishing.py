"""All or nothing, and nothing of the user's lost."""

import errno
import os
import resource
import stat
from pathlib import Path

import pytest
from support import WORDCOUNT, cli, job_file, leftovers, run_inline, tree, write

import mapmill as mr
from mapmill.driver.commit import local
from mapmill.driver.commit.local import LocalCommitter
from mapmill.spec.errors import StorageError

COUNT = mr.Step(lambda _, line: [(line, 1)], reducer=mr.sum)


@pytest.fixture
def old():
    run_inline(COUNT, write("in/a.txt", "a\nb\nc\n"), "out", reducers=3)
    return tree("out")


def test_an_existing_output_is_refused(old):
    with pytest.raises(mr.UsageError, match="--overwrite"):
        run_inline(COUNT, "in", "out")
    assert tree("out") == old


@pytest.mark.parametrize("can_swap", [True, False])
def test_overwriting_leaves_only_the_new_parts(old, can_swap, monkeypatch):
    if not can_swap:
        monkeypatch.setattr(local, "exchange", lambda *_: False)
    os.chmod("out", 0o700)
    run_inline(COUNT, "in", "out/", reducers=1, overwrite=True)
    assert list(tree("out")) == ["_SUCCESS", "part-00000.txt"] and not leftovers()
    assert stat.S_IMODE(os.stat("out").st_mode) == 0o700


def test_the_old_output_comes_back_if_the_new_cannot_be_moved_in(old, monkeypatch):
    def rename(source, target, real=os.rename):
        if source.endswith("/output"):
            raise OSError(errno.EIO, "Input/output error")
        real(source, target)

    monkeypatch.setattr(local, "exchange", lambda *_: False)
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(mr.JobFailed, match="Input/output error"):
        run_inline(COUNT, "in", "out", overwrite=True)
    assert tree("out") == old


def test_a_failed_run_leaves_the_old_output(old):
    with pytest.raises(mr.JobFailed):
        run_inline(mr.Step(reducer=lambda *_: 1 / 0), "in", "out", overwrite=True)
    assert tree("out") == old and not leftovers()


@pytest.mark.parametrize(
    "inputs, output",
    [
        ("out", "out"),
        (".", "out"),
        ("out/part-00000.txt", "out"),
        ("link", "out"),
        ("in", "in"),
        ("in", "in/a.txt"),
        ("in", "."),
    ],
)
def test_an_output_never_replaces_an_input(old, inputs, output):
    os.symlink("out", "link")
    before = tree(".")
    with pytest.raises(mr.UsageError):
        run_inline(COUNT, inputs, output, overwrite=True)
    assert tree(".") == before


def test_a_new_output_may_lie_in_an_input(old):
    assert run_inline(COUNT, "in", "in/out").input_records == 3


def test_the_job_file_and_side_files_are_inputs_too():
    job, side = job_file(WORDCOUNT), write("side.txt", "x")
    for output in (job, side):
        assert (
            "overlaps"
            in cli("run", job, "-", "--file", side, "-o", output, "--overwrite", status=2).stderr
        )


@pytest.mark.parametrize("files", [["thesis.doc"], ["_SUCCESS", "part-00000"]])
def test_only_a_mapmill_folder_is_replaced(files):
    for name in files:
        write(f"out/{name}", "")
    with pytest.raises(mr.UsageError, match="did not write"):
        run_inline(COUNT, write("in.txt", "a"), "out", overwrite=True)
    assert list(tree("out")) == files


def test_a_file_added_to_an_output_is_not_lost_even_during_the_run(old):
    step = mr.Step(lambda *_: [(write("out/notes.md", "mine"), 1)])
    with pytest.raises(mr.UsageError, match=r"holds notes\.md"):
        run_inline(step, "in", "out", overwrite=True)
    assert tree("out") == {**old, "notes.md": b"mine"}


def test_an_empty_folder_a_file_and_a_link_are_replaced(old):
    os.mkdir("empty"), write("file", "x"), os.symlink("out", "link")
    for output in ("empty", "file", "link"):
        run_inline(COUNT, "in", output, overwrite=True)
        assert Path(output, "part-00000.txt").read_text() == "a\t1\nb\t1\nc\t1\n"
    assert os.path.islink("link")


def test_two_runs_on_one_output_exclude_each_other():
    job = job_file(WORDCOUNT)
    step = mr.Step(lambda *_: [(None, cli("run", job, job, "-o", "out", status=2).stderr.strip())])
    run_inline(step, write("in.txt", "a"), "out")
    assert "another run is writing" in Path("out/part-00000.txt").read_text()


@pytest.mark.parametrize("role, file", [("mapper", "shuffle"), ("reducer", "part")])
def test_a_full_disk_names_the_place_and_keeps_the_old_output(old, role, file):
    job = job_file(f"""
        def mapper(source, line): yield line, 1
        def reducer(key, values): yield key, 1
        def {role}(key, value): yield "k", "x" * 2_000_000
    """)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    errors = cli(
        "run", job, "in", "-o", "out", "--overwrite", status=1, preexec_fn=limit_files
    ).stderr
    assert "cannot write" in errors and ".out.mapmill" in errors and file in errors
    assert "Traceback" not in errors and tree("out") == old
    assert cli("run", job, "in", "-o", "out", "--overwrite", "--resume").stderr.count(
        "Resumed"
    ) == (role == "reducer")


def test_the_list_of_rejects_beside_a_file_is_guarded_like_the_output():
    listed = run_inline(
        mr.Step(), write("in.jsonl", "1\nx\n"), "r.jsonl", skip_bad_records=1
    ).rejected_file
    assert os.path.basename(listed) == "_r.jsonl.rejected.jsonl"
    with pytest.raises(mr.UsageError, match="overlaps"):
        run_inline(mr.Step(), listed, "r.jsonl", overwrite=True)
    os.remove("r.jsonl")
    with pytest.raises(mr.UsageError, match="exists"):
        run_inline(mr.Step(), "in.jsonl", "r.jsonl", skip_bad_records=1)
    run_inline(mr.Step(), write("in.jsonl", "1\n"), "r.jsonl", overwrite=True)
    assert not os.path.exists(listed)


def test_an_output_given_as_a_side_folder_is_not_replaced(old):
    with pytest.raises(mr.UsageError, match="overlaps"):
        run_inline(COUNT, "in", "out", overwrite=True, files={"out": os.path.abspath("out")})


def test_a_run_that_cannot_begin_gives_its_lock_back(monkeypatch):
    def full(self):
        raise StorageError("no space")

    with monkeypatch.context() as patch, pytest.raises(mr.JobFailed, match="no space"):
        patch.setattr(LocalCommitter, "reset_scratch", full)
        run_inline(mr.Step(), write("a", "x"), "new")
    assert run_inline(mr.Step(), "a", "new").output_pairs == 1


def test_every_part_is_on_the_disk_before_the_output_appears(monkeypatch):
    synced = set()
    monkeypatch.setattr(
        os, "fsync", lambda file: os.path.exists("new") or synced.add(os.fstat(file).st_ino)
    )
    run_inline(mr.Step(reducer=mr.count), write("a", "x"), "new", reducers=3)
    assert len(files := os.listdir("new")) == 4
    assert {os.stat(f"new/{name}").st_ino for name in files} <= synced
