"""`@mr.once`, `mr.worker_index` and the threads of numeric libraries."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from coordinators import Cluster
from support import cli, job_file, pairs_of, write

import mapmill as mr
from mapmill.client.check import differences
from mapmill.spec import pickling
from mapmill.worker import resources


def test_threads_share_one_result_and_an_exception_is_not_kept():
    calls, together = [], threading.Barrier(8)

    @mr.once
    def model():
        calls.append(1)
        threading.Event().wait(0.01)
        if len(calls) == 1:
            raise OSError
        return object()

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(lambda: (together.wait(), model())[1]) for _ in range(8)]
    made = [each.result() for each in futures if not each.exception()]
    assert len(calls) == 2 and made == [model()] * 7


def test_coroutines_share_one_result_though_its_maker_fails_or_is_cancelled():
    calls = []

    @mr.once
    async def client():
        calls.append(1)
        await asyncio.sleep(0)
        return 1 / (len(calls) - 2) and object()

    async def use():
        tasks = [asyncio.create_task(client()) for _ in range(6)]
        await asyncio.sleep(0)
        tasks[0].cancel(), tasks[5].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    cancelled, failed, *made, _ = asyncio.run(use())
    assert (type(cancelled), type(failed)) == (asyncio.CancelledError, ZeroDivisionError)
    assert len(calls) == 3 and made == [asyncio.run(client())] * 3


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("takes_batches", [False, True])
def test_no_record_is_skipped_because_a_model_did_not_load(takes_batches, concurrency):
    def run(failures):
        loads = []

        @mr.once
        def model():
            loads.append(1)
            if len(loads) <= failures:
                raise OSError("no model")

        def mapper(_, given):
            yield model(), given[0]

        step = mr.Step(
            mr.batch(size=1)(mapper) if takes_batches else mapper, concurrency=concurrency
        )
        return pairs_of(step, write("in", "a\nb\nc\n"), skip_bad_records=9)

    assert [line for _, line in run(failures=1)] == ["a", "b", "c"]
    with pytest.raises(mr.JobFailed, match="OSError: no model"):
        run(failures=1000)


def test_each_test_run_makes_its_own_result():
    @mr.once
    def factor():
        mr.increment("loads")
        return int(mr.param("factor"))

    step = mr.Step(lambda _, n: [(None, n * factor())])
    for given in (2, 3):
        result = mr.test(step, {"a": [1], "b": [1]}, params={"factor": given})
        assert list(result.pairs()) == [(None, given)] * 2 and result.counters == {"loads": 1}


def test_a_pickled_function_leaves_its_result_behind():
    lock = mr.once(lambda: threading.Lock())
    before, made = pickling.dumps(lock), lock()
    copy = pickle.loads(pickling.dumps(lock))
    assert pickling.dumps(lock) == before and copy() is copy() is not made


def test_what_cannot_have_one_result_is_refused():
    with pytest.raises(mr.UsageError, match="no arguments"):
        mr.once(lambda name: name)
    with pytest.raises(mr.UsageError, match="not yield"):
        mr.once(lambda: (yield))


def test_outside_a_worker_the_index_is_zero():
    assert list(mr.test(mr.Step(lambda *_: [(None, mr.worker_index())]), [1]).pairs()) == [
        (None, 0)
    ]


def test_check_allows_for_a_models_rounding_but_no_more():
    def differ(left, right):
        return differences([(None, left)], [(None, right)]) != ([], [])

    vector = np.array([0.3, -2e-4, 7.1], np.float32)
    assert not differ(vector, np.nextafter(vector + np.float32(4e-8), np.float32(9)))
    assert differ(vector, vector * np.float32(1.001))
    assert differ(0.3, 0.3000001) and differ(1e6, 1e6 + 1)


@pytest.mark.slow
def test_check_makes_the_result_once():
    job_file("""
        import mapmill as mr

        @mr.once
        def model():
            open("loads", "a").write("x")
            return str.upper

        def mapper(source, line):
            yield model()(line), 1
    """)
    cli("check", "job.py", write("in", "a\nb\nc\n"))
    assert Path("loads").read_text() == "x"


@pytest.mark.slow
def test_workers_have_a_result_and_an_index_each_which_a_replacement_takes_over(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    job_file("""
        import glob, os, time
        import mapmill as mr

        @mr.once
        def model():
            open(f"load-{mr.worker_index()}-{os.getpid()}", "x").close()

        def wait_for(loads):
            while len(glob.glob("load-*")) < loads:
                time.sleep(0.01)

        def mapper(source, line):
            model(), wait_for(2)
            if mr.worker_index() == 0 and len(glob.glob("load-0-*")) == 1:
                os.kill(os.getpid(), 9)
            wait_for(3)
            yield mr.worker_index(), None
    """)
    for number in range(6):
        write(f"in/{number}", "x\n")
    shown = cli("run", "job.py", "in", "--workers", 2, "--split-size", 2).stdout
    assert set(shown.split()) == {"0", "1"}
    assert sorted(path.name[:6] for path in Path().glob("load-*")) == ["load-0", "load-0", "load-1"]


@pytest.mark.slow
def test_two_worker_commands_on_a_machine_have_different_numbers(start, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    job_file("""
        import glob, os, time
        import mapmill as mr

        def mapper(source, line):
            open(f"{line}-{os.getpid()}-{mr.worker_index()}", "w").close()
            while len(glob.glob(f"{line}-*")) < 2:
                time.sleep(0.01)
    """)
    write("in/a", f"{tmp_path}/mark"), write("in/b", f"{tmp_path}/mark")
    cluster = Cluster(start)
    coordinator = cluster.coordinator()
    cluster.worker(), cluster.worker()
    coordinator.finish()
    assert sorted(path.name[-1] for path in tmp_path.glob("mark-*")) == ["0", "1"]


@pytest.mark.slow
def test_a_function_that_is_redefined_between_runs():
    for answer in (1, 2):
        model = mr.once(lambda answer=answer: (threading.Lock(), answer))
        model()
        step = mr.Step(lambda *_, model=model: [(None, model()[1])])
        assert list(mr.run(step, write("in", "x"), workers=1).pairs()) == [(None, answer)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "workers, given, expected",
    [(1, {}, "8 8"), (3, {}, "2 2"), (1, {"OMP": 3}, "3 3"), (1, {"OPENBLAS": 5}, "8 5")],
)
def test_numeric_libraries_share_the_cores(workers, given, expected, monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 8)
    for name in ("OMP", "OPENBLAS"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    for name, count in given.items():
        monkeypatch.setenv(f"{name}_NUM_THREADS", str(count))
    job = job_file("""
        import sys
        from os import environ
        sys.modules["xgboost"] = sys
        def mapper(source, line):
            yield environ["OMP_NUM_THREADS"], environ["OPENBLAS_NUM_THREADS"]
    """)
    result = mr.run(job, write("in", "x"), workers=workers)
    assert " ".join(*result.pairs()) == expected
    said = [note[:38] for note in result.summary.notes]
    assert said == [f"numeric libraries were given {expected[0]} threads"] * ("OMP" not in given)
