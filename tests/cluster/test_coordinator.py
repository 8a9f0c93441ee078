"""Joining, shipping code, and what a worker may and may not do."""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3
from coordinators import Cluster, Gated
from support import WORDCOUNT, cli, job_file, tree, wait_until, write

from mapmill.spec import wire
from mapmill.spec.events import Failed, Finished
from mapmill.spec.failure import Failure
from mapmill.spec.job import JobSpec, StepSpec
from mapmill.spec.protocol import (
    PYTHON,
    CompleteRequest,
    Heartbeat,
    Instructions,
    Join,
    ReadRequest,
    WriteRequest,
)
from mapmill.spec.tasks import TaskResult, WrittenFile
from mapmill.spec.version import VERSION


@pytest.fixture
def cluster(start):
    return Cluster(start)


def listening(coordinator):
    return wait_until(lambda: re.search(r"Listening.*\n.*\n", coordinator.said()))[0]


def test_a_worker_elsewhere_gets_code_modules_files_and_gives_the_same_output(cluster):
    write(
        "code/words/__init__.py",
        "from pathlib import Path\nSTOP = Path(__file__).with_name('stop.txt').read_text()",
    )
    write("code/words/stop.txt", "the"), write("code/late.py", "N = 2")
    job_file(
        """
        import importlib, os
        import mapmill as mr
        from words import STOP

        def count(source, line):
            assert "MAPMILL_TOKEN" not in os.environ and open(mr.file("side.txt")).read() == "side"
            weight = importlib.import_module("late").N * int(mr.param("n")) // len(line)
            return [(word, weight) for word in line.split() if word != STOP]

        job = mr.Job(
            mr.Step(count, reducer=mr.sum, name="counts"),
            mr.Step(lambda word, n: [("all", n)], reducer=mr.sum, name="total"),
            mr.Step(lambda word, n: [(n / mr.side("total")["all"], word)], input="counts", side="total", total_order=True),
        )
    """,
        "code/job.py",
    )
    write("in/caf\udce9.gz", gzip.compress(b"the cat sat\n\nthe end\n" * 2 + b"a cat\n" * 500))
    options = [
        "--param",
        "n=60",
        "--file",
        write("side.txt", "side"),
        "-r",
        3,
        "--split-size",
        900,
        "--skip-bad-records",
        2,
    ]
    cli("run", "code/job.py", "in", "-o", "expected", *options)
    os.mkdir("elsewhere")
    worker = cluster.worker("--workers", 2, cwd="elsewhere")
    cluster.coordinator("code/job.py", "in", "-o", "out", *options).finish()
    assert "published" in worker.finish() and tree("out") == tree("expected")


def test_only_the_modules_that_a_job_imports_leave_the_machine(cluster):
    write("helper.py", ""), write("unrelated.py", ""), write("notes.txt", ""), write("in/a", "x")
    job_file(
        "import helper, os\ndef mapper(k, v): yield None, sorted(os.listdir(os.path.dirname(__file__)))"
    )
    cluster.coordinator()
    cluster.worker(env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}).finish()
    assert Path("out/part-00000.txt").read_text() == '["helper.py","job.py"]\n'


def test_workers_exit_with_1_when_the_job_fails(cluster):
    job_file("def mapper(source, line): 1 / 0"), write("in/a", "x")
    workers = [cluster.worker() for _ in range(2)]
    errors = cluster.coordinator().finish(1)
    assert 'File "job.py", line 1' in errors and "in/a:1" in errors
    assert all("ZeroDivisionError" in worker.finish(1) for worker in workers)


def test_a_worker_that_comes_just_after_publishing_exits_with_0(cluster):
    job_file(WORDCOUNT), write("in/a", "x")
    slower = "import mapmill.executors.remote as p; p._LINGER_S *= 20; from mapmill.cli.main import main; main()"
    cluster.coordinator(program=[sys.executable, "-c", slower])
    cluster.worker().finish()
    assert "published" in cluster.worker().finish()


def test_a_worker_gives_up_after_its_wait(cluster):
    assert "gave up on the coordinator" in cluster.worker("--wait", 1).finish(1)


def test_a_token_is_made_shown_required_and_good_after_a_restart(cluster):
    gated = Gated()
    gated.hold("r0")
    bare = {name: value for name, value in gated.env.items() if name != "MAPMILL_TOKEN"}
    coordinator = cluster.coordinator(env=bare)
    token = re.search(r"MAPMILL_TOKEN=(\S{32}) mr worker", listening(coordinator))[1]
    assert "refuses the token" in cluster.worker().finish(2)
    assert "set MAPMILL_TOKEN" in cluster.worker(env=bare).finish(2)
    worker = cluster.worker(env={**bare, "MAPMILL_TOKEN": token})
    gated.reached("r0")
    coordinator.kill()
    coordinator.wait()
    assert token not in Path(".out.mapmill/journal").read_text()
    gated.release("r0")
    cluster.coordinator("job.py", "in", "-o", "out", "--resume", env=bare)
    worker.finish()


def test_tls_whose_key_stays_with_the_coordinator(cluster):
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(certify.split(), check=True, capture_output=True)
    (
        job_file(
            "import os\ndef mapper(k, v): yield v, os.path.exists(os.path.dirname(__file__) + '/key.pem')"
        ),
        write("in/a", "x"),
    )
    coordinator = cluster.coordinator(
        ".", "in", "-o", "out", "--tls-cert", "cert.pem", "--tls-key", "key.pem"
    )
    url = re.search(r"https://[\d.]+:\d+", listening(coordinator))[0]
    assert "is not trusted" in cluster.worker(url=url).finish(1)
    cluster.worker("--ca-file", "cert.pem", url=url).finish()
    assert Path("out/part-00000.txt").read_text() == "x\tfalse\n"


@pytest.mark.parametrize(
    "module, name, words",
    [("version", "VERSION", "Mapmill 9.9"), ("protocol", "PYTHON", "Python 9.9")],
)
def test_a_version_that_does_not_fit_is_refused(cluster, module, name, words):
    job_file(WORDCOUNT), write("in/a", "x")
    cluster.coordinator()
    code = f"import mapmill.spec.{module} as m; m.{name} = '9.9'; from mapmill.cli.main import main; main()"
    assert f"this worker has {words}" in cluster.worker(
        program=[sys.executable, "-c", code]
    ).finish(2)


def test_wrong_calls(cluster):
    job_file(WORDCOUNT), write("in/a", "x")
    listening(cluster.coordinator())
    assert "cannot listen" in cluster.coordinator().finish(2)
    assert "-o OUT" in cli("coordinator", "job.py", "in", status=2).stderr
    assert (
        "HOST:PORT"
        in cli("coordinator", "job.py", "in", "-o", "o", "--listen", "80", status=2).stderr
    )
    assert "not a coordinator's URL" in cli("worker", "ftp://127.0.0.1", status=2).stderr


class HandWorker:
    """Speaks the protocol by hand, and holds the first map task."""

    def __init__(self, cluster, inputs="in", output="out"):
        self.url = cluster.url
        self.coordinator = cluster.coordinator(
            job_file(WORDCOUNT), inputs, "-o", output, "--max-attempts", 1
        )
        listening(self.coordinator)
        self.run = json.loads(self.call("/v1/join", Join(VERSION, PYTHON, "hand", 1)).data)["run"]
        describe = self.report(claim=True).task
        orders = self.report(
            Finished(describe.attempt, TaskResult(job=JobSpec((StepSpec(0, "s"),)))), claim=True
        )
        self.task, self.ticket = orders.task, orders.ticket

    def call(self, path, message=None, token="test-token", method="POST", **headers):
        body = message if isinstance(message, bytes | None) else wire.encode(message)
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        return urllib3.request(
            method,
            path if "://" in path else self.url + path,
            body=body,
            headers=headers,
            retries=False,
        )

    def report(self, *events, claim=False, slot="hand-0"):
        return wire.decode(
            self.call("/v1/report", Heartbeat(self.run, slot, list(events), claim)).data,
            Instructions,
        )

    def ask(self, ask):
        return self.call("/v1/urls", ask, self.ticket)

    def url_for(self, ask):
        return json.loads(self.ask(ask).data)[0]


@pytest.fixture
def hand(cluster):
    write("in/a", "first"), write("in/b", "second")
    return HandWorker(cluster)


def test_every_request_needs_the_token(hand):
    routes = [
        "POST /v1/join",
        "GET /v1/job/0",
        "POST /v1/report",
        "POST /v1/urls",
        "GET /v1/data/x/0",
        "GET /",
    ]
    for method, path in map(str.split, routes):
        assert [hand.call(path, b"{}", token, method).status for token in (None, "wrong")] == [
            401,
            401,
        ]
    assert hand.call("/v1/job/0", None, hand.ticket, "GET").status == 401
    assert hand.call("/v1/report", b"[not json").status == 400


def test_a_worker_touches_only_its_tasks_objects(hand):
    own, folder = hand.task.blobs()[0].location, hand.task.folder
    for location in (os.path.abspath("in/b"), os.path.abspath("job.py"), own + "/../b"):
        assert hand.ask(ReadRequest([location])).status == 403
    for location in (
        own,
        f"{folder}/../part-0",
        f"{folder}/..",
        f"{folder}x/part-0",
        os.path.abspath("part-0"),
    ):
        assert hand.ask(WriteRequest(location, 1, 0, 1)).status == 403
    reading, writing = (
        hand.url_for(ReadRequest([own])),
        hand.url_for(WriteRequest(f"{folder}/part-0", 1, 0, 1)),
    )
    assert hand.call(reading, None, None, "GET", Range="bytes=1-3").data == b"irs"
    assert hand.call(reading, b"x", None, "PUT").status == 403
    assert hand.call(writing, b"x", None, "PUT").status == 200
    hand.ask(CompleteRequest(f"{folder}/part-0", [""], True))
    assert hand.call(writing, b"y", None, "PUT").status == 403
    hand.report(Finished(hand.task.attempt, TaskResult((WrittenFile("part-0", 1),))))
    assert hand.call(reading, None, None, "GET", Range="bytes=1-3").status == 401
    assert Path("in/a").read_text() == "first" and Path(folder, "part-0").read_text() == "x"


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [
        WrittenFile("../../../in/b", 6),
        WrittenFile("part-0", 1, 0, "../up"),
        WrittenFile("part-0", 2),
        None,
    ],
    ids=str,
)
def test_a_worker_cannot_name_paths_in_its_result(hand, file):
    location = f"{hand.task.folder}/part-0"
    hand.call(hand.url_for(WriteRequest(location, 1, 0, 1)), b"x", None, "PUT")
    hand.ask(CompleteRequest(location, [""], True))
    result = TaskResult((file,)) if file else TaskResult(job=JobSpec(()))
    hand.report(Finished(hand.task.attempt, result))
    assert "did not write" in hand.coordinator.finish(1) and os.path.exists("in/b")


def test_a_report_about_another_slots_attempt_changes_nothing(hand):
    hand.report(Failed(hand.task.attempt, Failure("not mine")), slot="other")
    assert hand.report() == Instructions("running")


def test_a_side_folder_arrives_whole_and_its_scripts_run(cluster):
    write("m/.cfg", ""), write("m/v2/tool", "#!/bin/sh\necho ran"), os.mkdir("m/empty")
    os.chmod("m/v2/tool", 0o755), os.symlink("v2", "m/latest"), write("in/a", "x")
    job_file("""
        import os, subprocess, mapmill as mr

        def mapper(source, line):
            yield subprocess.getoutput(mr.file("m") + "/latest/tool"), sorted(os.listdir(mr.file("m")))
    """)
    cluster.coordinator("job.py", "in", "-o", "out.txt", "--file", "m")
    cluster.worker().finish()
    assert Path("out.txt").read_text() == 'ran\t[".cfg","empty","latest","v2"]\n'


def test_a_large_range_arrives_whole_and_a_changed_file_does_not(cluster):
    data = os.urandom(300_000)
    write("in/a.gz", data)
    hand = HandWorker(cluster)
    url = hand.url_for(ReadRequest([hand.task.blobs()[0].location]))
    for _ in range(2):
        assert hand.call(url, None, None, "GET", Range="bytes=7-250000").data == data[7:250_001]
    assert hand.call(url, None, None, "GET", Range="bytes=300000-").status == 416
    writing = hand.url_for(WriteRequest(f"{hand.task.folder}/part-0", 1, 0, len(data) * 30))
    assert hand.call(writing, data * 30, None, "PUT").status == 200
    assert Path(hand.task.folder, "part-0").read_bytes() == data * 30
    write("in/a.gz", data[::-1])
    assert hand.call(url, None, None, "GET", Range="bytes=7-250000").status == 412
