import gc
import os
import subprocess
import sys
import threading

import pytest
from jupyter_client.manager import start_new_kernel
from support import WORDCOUNT, cli, job_file, write

import mapmill as mr

COUNT = mr.Job(mr.Step(lambda _, line: [(word, 1) for word in line.split()], reducer=mr.sum))


@pytest.fixture(autouse=True)
def text(in_an_empty_folder):
    write("in.txt", "a b a\n")


def test_a_result_is_lossless_feeds_a_run_and_goes_with_its_files():
    first = mr.run(COUNT, "in.txt")
    second = mr.run(mr.Step(lambda word, count: [((count, word), {count})]), [first])
    assert list(second.pairs()) == [((2, "a"), {2}), ((1, "b"), {1})]
    path, pairs = second.path, second.pairs()
    del second
    gc.collect()
    assert len(list(pairs)) == 2
    del pairs
    gc.collect()
    assert not path.exists()


@pytest.mark.parametrize("output", ["out", "out.jsonl", "out.csv.gz", "out.parquet", "out.pairs"])
def test_pairs_come_back_from_any_output(tmp_path, output):
    result = mr.run(job_file(WORDCOUNT), [tmp_path / "in.txt"], tmp_path / output, workers=1)
    assert dict(result.pairs()) == {"a": 2, "b": 1} and result.path == tmp_path / output


def test_errors():
    with pytest.raises(mr.JobFailed, match=r"in\.txt:1") as raised:
        mr.run(mr.Step(lambda *_: 1 / 0), "in.txt")
    assert raised.value.failure.place.text == "a b a"
    lock = threading.Lock()
    with pytest.raises(mr.UsageError, match="cannot be sent"):
        mr.run(mr.Step(lambda *_: lock), "in.txt")
    with pytest.raises(mr.UsageError, match="does not exist"):
        mr.run(COUNT, "missing.txt")


def test_mr_test_runs_here_and_chains_the_original_error():
    seen = []
    mr.test(
        mr.Step(lambda source, record: seen.append((os.getpid(), source, record))),
        {"a": [1], "b": [{"k": 2}]},
    )
    assert seen == [(os.getpid(), "a", 1), (os.getpid(), "b", {"k": 2})]
    with pytest.raises(mr.JobFailed) as raised:
        mr.test(mr.Step(lambda *_: {}["missing"]), [1])
    assert isinstance(raised.value.__cause__, KeyError)


def script(code):
    return subprocess.check_output([sys.executable, job_file(code, "dir/script.py")], text=True)


def test_a_script_needs_no_main_guard_and_its_classes_come_back():
    write("dir/helper.py", "def size(text): return len(text)")
    assert (
        script("""
        from dataclasses import dataclass
        import helper, mapmill as mr

        @dataclass
        class Box:
            size: int

        print("started")
        boxes = mr.run(mr.Step(lambda _, line: [("k", Box(helper.size(line)))], reducer=lambda k, v: [(k, next(v))]), "in.txt")
        print(list(boxes.pairs()) == [("k", Box(5))])
        print(list(mr.run(mr.Step(lambda key, box: [(key, box.size)]), boxes).pairs()))
    """)
        == "started\nTrue\n[('k', 5)]\n"
    )


def test_instances_of_a_job_files_class_come_back():
    job_file(
        "import collections\nBox = collections.namedtuple('Box', 'n')\ndef mapper(k, v): yield k, Box(1)"
    )
    assert (
        script("import mapmill as mr\nprint(*mr.run('job.py', 'in.txt').pairs())")
        == "('in.txt', Box(n=1))\n"
    )


def test_each_job_files_result_has_its_own_classes_and_parameters():
    for name in "ab":
        job_file(
            f"""
            import mapmill as mr
            class Box:
                whose = {name!r} + mr.param("n")
            def mapper(k, v):
                yield from [(k, Box())] * 2
            """,
            f"{name}.py",
        )
    code = """
        import mapmill as mr
        results = [mr.run(job, "in.txt", params={"n": n}) for n, job in enumerate(["a.py", "b.py", "a.py"])]
        print(*(box.whose for pairs in zip(*(each.pairs() for each in results)) for _, box in pairs))
        again = mr.run("a.py", "in.txt", params={"n": 0}, reducers=2)
        print([type(next(each.pairs())[1]) is type(next(again.pairs())[1]) for each in results])
    """
    assert script(code) == "a0 b1 a2 a0 b1 a2\n[True, False, False]\n"
    cli("run", "a.py", "in.txt", "-o", "out.pairs", "--param", "n=1")
    assert "own classes" in cli("results", "out.pairs", "--input-format", "pairs", status=2).stderr


def test_in_a_jupyter_kernel_with_lambdas_and_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(kernel_name="python3", cwd=str(tmp_path))
    messages = []
    try:
        for cell in (
            "import mapmill as mr\nweight = 10",
            "step = mr.Step(lambda _, line: [(w, weight) for w in line.split()], reducer=mr.sum)",
            "dict(mr.run(mr.Job(step), ['in.txt']).pairs())",
        ):
            client.execute_interactive(cell, timeout=100, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = {m["msg_type"]: m["content"].get("data", {}).get("text/plain") for m in messages}
    assert shown["execute_result"] == "{'a': 20, 'b': 10}"
    assert [row.split()[:3] for row in shown["update_display_data"].splitlines()] == [
        [stage, "━" * 20, "100%"] for stage in ("map", "reduce")
    ]


def test_each_job_tested_in_one_process_gets_its_own_modules():
    for number in (1, 2):
        write(f"j{number}/helper.py", f"N = {number}")
        path = job_file("import helper\ndef mapper(k, v): yield helper.N, v", f"j{number}/job.py")
        assert list(mr.test(path, [0]).pairs()) == [(number, 0)]


def test_an_earlier_result_is_utf8_whatever_the_encoding():
    first = mr.run(mr.Step(lambda *_: [(None, "é")]), "in.txt", "out")
    second = mr.run(mr.Step(), [first, write("latin", b"\xe9")], encoding="latin-1")
    assert [line for _, line in second.pairs()] == ["é", "é"]
