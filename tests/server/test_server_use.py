"""What a user does with a server, through the command line and the client."""

import gzip
import json
import os
import re
import signal
import time
import zipfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx
import jwt
import pytest
from coordinators import Gated
from servers import Server
from support import ROOT, WORDCOUNT, cli, free_port, job_file, leftovers, tree, wait_until, write
from xxhash import xxh3_128

import mapmill as mr
from mapmill.spec import api

ODD_NAMES = ["../up.txt", "a'b\"c;.txt", "line\nbreak.txt", "\x1b[2Jclear.txt", "<b>é%00.txt"]


def test_with_no_options_the_command_line_finds_it(start):
    bare = {name: value for name, value in os.environ.items() if name != "MAPMILL_TOKEN"}
    server = start("server", "--listen", "127.0.0.1:0", "--workers", 1, env=bare)
    wait_until(lambda: '"ready"' in server.said())
    done = cli("run", job_file(WORDCOUNT), "-", "--on", "server", input="b a b", env=bare)
    assert done.stdout == "a\t1\nb\t2\n"
    (token,) = Path(os.environ["XDG_DATA_HOME"]).rglob("token")
    assert token.stat().st_mode & 0o077 == 0 and token.read_text().strip() not in server.said()
    server.terminate()
    server.finish(0)


@pytest.mark.parametrize("output", ["out", "out.csv", "out.txt.gz"])
def test_a_run_gives_what_a_local_run_does(user, output):
    write("code/helper.py", "def weigh(word): return 6 // (len(word) - 4)")
    job_file(
        """
        import os, helper, mapmill as mr

        def mapper(source, line):
            mr.increment("lines")
            extra = open(mr.file("side.txt")).read() + mr.param("p") + os.listdir(mr.file("folder"))[0]
            return [(word, (source, helper.weigh(word), extra)) for word in line.split()]

        def reducer(word, found):
            yield word, len(set(found))
    """,
        "code/job.py",
    )
    write("in/a.txt", "to be or\nfour\nnot to be\n" + "be\n" * 500), write("in/empty", "")
    write("in/b.gz", gzip.compress(b"to see\n")), write("folder/x", "")
    call = ["run", "code/job.py", "in", "--file", write("side.txt", "s"), "--file", "folder"]
    call += ["--param", "p=é", "-r", 3, "--skip-bad-records", 1, "--split-size", 600]
    local = user.json(*call, "-o", f"local/{output}")
    remote = user.json(*call, "-o", f"remote/{output}", "--on", "server")
    assert tree("remote") == tree("local") and not leftovers("remote")
    for name in ("counters", "rejected", "input_records", "output_pairs", "output_bytes"):
        assert remote[name] == local[name]
    assert "exists" in user.cli(*call, "-o", f"remote/{output}", "--on", "server", status=2).stderr


def test_from_python_with_a_lambda_and_a_result_as_input(user, monkeypatch):
    (
        monkeypatch.setenv("MAPMILL_SERVER", user.client.url),
        monkeypatch.setenv("MAPMILL_TOKEN", user.token),
    )
    first = mr.run(
        mr.Step(lambda _, line: [((w, 1), {2}) for w in line.split()]),
        write("a", "x y"),
        on="server",
    )
    second = mr.run(mr.Step(reducer=mr.count), [first, first], on="server")
    assert list(first.pairs()) == [(("x", 1), {2}), (("y", 1), {2})]
    assert dict(second.pairs()) == {("x", 1): 2, ("y", 1): 2}


def test_submit_watch_results_chain_and_delete(server, user):
    id = user.submit(job_file(WORDCOUNT), write("a.txt", "x y x"), "-r", 2, "--name", "first")
    assert "succeeded" in user.cli("status", id, "--watch").stdout
    assert re.match(r"x +2 +█+\ny +1 +█+\n", user.cli("results", id).stdout)
    assert user.json("results", id, "-o", "out")["pairs"] == [["x", 2], ["y", 1]]
    cli("run", "job.py", "a.txt", "-r", 2, "-o", "expected")
    assert tree("out") == tree("expected")
    assert [(task.stage, task.state) for task in user.client.tasks(id)] == [
        (n, "succeeded") for n in (0, 1, 2, 3, 3)
    ]
    assert {"id": id, "name": "first"}.items() <= user.json("jobs")[0].items()
    data = user.json("upload", write("more.txt", "x"))[0]["id"]
    second = user.finished("job.py", f"job:{id}", f"file:{data}")
    assert dict(user.json("results", second.id)["pairs"]) == {"x": 2, "y": 1, "1": 1, "2": 1}
    wait_until(lambda: [each.rpartition("/")[2] for each in server.stored(id)] == ["part-0"] * 2)
    user.cli("delete", id, data)
    assert "no such" in user.cli("status", id, status=2).stderr
    wait_until(lambda: not server.stored(id) and not server.stored(data))


def test_results_are_urls_that_are_good_for_an_hour_and_need_no_token(user):
    (file,) = next(user.client.results(user.finished().id)).items
    response = httpx.get(file.url, trust_env=False)
    assert response.text == "a\t2\nb\t1\n" and response.headers["Content-Disposition"].startswith(
        "attachment"
    )
    if query := parse_qs(urlsplit(file.url).query):
        assert query["X-Amz-Expires"] == ["3600"]
        tampered = file.url.replace("Expires=3600", "Expires=7200")
    else:
        base, _, signed = file.url.rpartition("/")
        claims = jwt.decode(signed, options={"verify_signature": False})
        assert claims["exp"] - time.time() == pytest.approx(3600, abs=120)
        tampered = f"{base}/{jwt.encode(claims, 'k' * 32)}"
    assert httpx.get(tampered, trust_env=False).status_code == 403
    assert httpx.put(file.url, content=b"x", trust_env=False).status_code == 403


def test_a_failure_shows_its_record_and_logs(user):
    job_file(
        "def mapper(source, line):\n    print('saw', line, '\\x1b[2J\\0')\n    yield line, 1 / int(line)"
    )
    options = "--on", "server", "--split-size", "1KB"
    shown = user.cli("run", "job.py", write("a.txt", "1\n0\n"), *options, status=1).stderr
    assert "a.txt:2" in shown and "ZeroDivisionError" in shown and 'File "job.py", line 3' in shown
    id = re.search(r"mr logs (\w+)", shown)[1]
    error = user.json("status", id)["error"]
    assert (error["source"], error["line"], error["record"]) == ("a.txt", 2, "0")
    assert user.cli("logs", id).stdout.count("saw 0 \\x1b[2J\\x00\n") == 2
    assert [each.state for each in user.client.attempts(id)] == ["succeeded", "failed", "failed"]
    user.cli("status", id, "--watch", status=1)


def test_a_flood_of_printing_keeps_its_beginning_and_end(user):
    job_file("def mapper(source, line):\n    for n in range(200_000): print(n)")
    (log,) = user.client.logs(user.finished("job.py", write("a", "x")).id)
    assert log.text.startswith("0\n1\n") and log.text.endswith("199999\n")
    assert len(log.text) < 70_000 and "bytes left out" in log.text


@pytest.mark.parametrize(
    "name, code, words",
    [
        ("job.zip", "no zip", "not a readable zip"),
        ("job.py", "def map(k, v): pass", "did you mean"),
    ],
)
def test_a_job_that_cannot_be_loaded_is_a_wrong_call(user, name, code, words):
    assert (
        words
        in user.cli("run", write(name, code), write("a", "x"), "--on", "server", status=2).stderr
    )


def test_ctrl_c_cancels_and_stops_the_task(server, user, start):
    job_file(
        "import os, time\ndef mapper(k, v):\n    print(os.getpid())\n    time.sleep(600)", "slow.py"
    )
    run = start("run", "slow.py", write("a", "x"), "--on", "server", "-o", "out", env=user.env)
    id = wait_until(
        lambda: [job.id for job in user.client.jobs("running") if job.name == "slow.py"]
    )[0]
    pid = int(wait_until(lambda: list(user.client.logs(id)))[0].text)
    needed = next(file.id for file in user.client.files() if file.name == "slow.py")
    assert "has not ended" in user.cli("delete", needed, status=2).stderr
    assert "cancel it first" in user.cli("delete", id, status=2).stderr
    run.send_signal(signal.SIGINT)
    run.finish(130)
    assert user.json("cancel", id)["state"] == "cancelled" and not leftovers()
    wait_until(lambda: not os.path.exists(f"/proc/{pid}") and not server.stored(id))


def test_an_upload_resumes_and_is_not_repeated(server, user):
    data = os.urandom(17 << 20)
    (upload,) = user.client.begin_uploads(
        [api.NewFile("big.bin", len(data), xxh3_128(data).hexdigest())]
    )
    assert [part.size >> 20 for part in upload.parts] == [8, 8, 1]
    second = upload.parts[1]
    assert httpx.put(upload.parts[2].url, content=b"short", trust_env=False).status_code in (
        403,
        413,
    )
    httpx.put(
        second.url, content=data[second.offset :][: second.size], trust_env=False
    ).raise_for_status()
    with pytest.raises(mr.UsageError, match="have not arrived"):
        user.client.complete_uploads([upload.file.id])
    assert "Sent 9 MB of 17 MB" in user.cli("upload", write("big.bin", data)).stderr
    assert "Sent 0 B of 17 MB" in user.cli("upload", "big.bin").stderr
    assert httpx.put(second.url, content=bytes(second.size), trust_env=False).status_code >= 400
    assert httpx.get(user.client.download(upload.file.id).url, trust_env=False).content == data
    assert server.stored(upload.file.id) == [
        f"users/{user.client.account().id}/raw/{upload.file.id}"
    ]
    assert user.json("upload", write("big.bin", data[:9]))[0]["id"] != upload.file.id


def test_submitting_is_safe_to_repeat(user):
    call = [
        job_file("import helper\nreducer = None"),
        write("a", "x"),
        "--key",
        os.urandom(8).hex(),
    ]
    write("helper.py", "")
    first = user.submit(*call)
    os.utime("helper.py", (1e9, 1e9))
    assert user.submit(*call) == first
    assert "another request" in user.cli("submit", *call, "-r", 2, status=2).stderr


def test_odd_names_stay_text(server, user):
    os.mkdir("here"), os.chdir("here")
    job_file("def mapper(source, line): yield None, [source]")
    job = user.finished(
        "job.py", *(write(name, "x") for name in ODD_NAMES), "--name", ODD_NAMES[3] + ODD_NAMES[2]
    )
    assert [key for _, key in user.json("results", job.id)["pairs"]] == [
        json.dumps([name], ensure_ascii=False, separators=(",", ":")) for name in ODD_NAMES
    ]
    assert set(ODD_NAMES) <= {file["name"] for file in user.json("files")}
    for command in (["files"], ["jobs"], ["status", job.id]):
        shown = user.cli(*command).stdout
        assert "\x1b" not in shown and "line\\nbreak" in shown
    assert all(
        re.fullmatch(r"users/\w+/(raw|code|jobs)/[\w./-]+", each) for each in server.stored()
    )
    for file in [each for each in user.client.files() if each.name in ODD_NAMES]:
        header = httpx.get(user.client.download(file.id).url, trust_env=False).headers[
            "Content-Disposition"
        ]
        assert re.fullmatch(r"attachment; filename\*=UTF-8''[\w.%]+", header)


def test_a_side_files_name_cannot_leave_the_workers_folder(user):
    job_file("import mapmill as mr\ndef mapper(k, v): yield None, mr.file('../../../x')")
    code, data = (user.json("upload", name)[0]["id"] for name in ("job.py", write("a", "x")))
    job = user.client.submit(
        api.NewJob(code, [api.Input(data)], files=[api.SideFile("../../../x", data)])
    )
    user.client.wait(job.id)
    assert user.json("results", job.id)["pairs"][0][1].endswith("/files/0/x")


def test_lists_come_in_pages(user):
    names = [write(f"many/{at:03}", "") for at in range(120)]
    assert [file["name"] for file in user.json("upload", "many")] == names
    seen, cursor = [], {}
    while (page := user.http.get("/files", params={"limit": 50, **cursor}).json())["next"]:
        seen, cursor = seen + page["items"], {"cursor": page["next"]}
    assert [file["name"] for file in seen + page["items"]][:120] == names[::-1]


@pytest.mark.slow
def test_limits_on_running_jobs_and_stored_bytes(own_server):
    gated = Gated()
    gated.hold("m0")
    user = (
        own_server("--max-running-jobs", 1, "--max-stored", "20KB", env=gated.env).launch().user()
    )
    first, second = (user.submit("job.py", "in") for _ in range(2))
    gated.reached("m0")
    wait_until(lambda: "waiting for its turn" in user.client.job(second).activity)
    assert [job.state for job in user.client.jobs()] == ["queued", "running"]
    gated.release("m0")
    assert [user.client.wait(id).state for id in (first, second)] == ["succeeded"] * 2
    assert (
        "past your limit of 20 KB"
        in user.cli("upload", write("big", "x" * 30_000), status=2).stderr
    )
    job_file("def mapper(source, line): yield None, 'x' * int(line)", "much.py")
    assert (
        "past your limit"
        in user.finished("much.py", write("a", "20000"), state="failed").error.message
    )
    assert (
        "may write 20 KB"
        in user.finished("much.py", write("a", "99999"), state="failed").error.message
    )


@pytest.mark.slow
def test_a_user_with_a_long_job_shares_the_workers(team):
    greedy, modest = team.user(), team.user()
    job_file("import time\ndef mapper(source, line): time.sleep(1)", "long.py")
    inputs = [write(f"in/{at}", "x") for at in range(60)]
    long = [greedy.submit("long.py", *inputs) for _ in range(2)]
    wait_until(lambda: all(greedy.client.job(id).state == "running" for id in long))
    modest.finished()
    assert [greedy.client.cancel(id).state for id in long] == ["cancelled"] * 2


@pytest.mark.slow
def test_a_worker_elsewhere_serves_job_after_job(start):
    address, token = f"127.0.0.1:{free_port()}", {"MAPMILL_WORKER_TOKEN": "for-workers"}
    user = Server(start, "--workers", 0, "--worker-listen", address, env=token).launch().user()
    id = user.submit()
    wait_until(lambda: "no worker is connected" in user.client.job(id).activity)
    assert "refuses the token" in start("worker", address).finish(2)
    worker = start(
        "worker", address, "--workers", 1, env={**os.environ, "MAPMILL_TOKEN": "for-workers"}
    )
    assert user.client.wait(id).state == "succeeded"
    job_file(
        "import sys\nsys.seen = getattr(sys, 'seen', 0) + 1\ndef mapper(k, v): yield print('private'), sys.seen"
    )
    for _ in range(2):
        assert user.cli("run", "job.py", "in.txt", "--on", "server").stdout == "1\n"
    assert "private" not in worker.said()


def test_health_metrics_and_logs(server, user):
    user.finished()
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    assert server.status("/healthz") == 200 and "mapmill_leading 1.0" in metrics
    assert re.search(
        r'mapmill_request_seconds_count{method="POST",route="/api/v1/jobs",status="202"} [1-9]',
        metrics,
    )
    assert (
        "request" in {entry["event"] for entry in server.log()}
        and user.token not in server.process.said()
    )


def test_the_client_example_of_the_manual(user, monkeypatch, capsys):
    (
        monkeypatch.setenv("MAPMILL_SERVER", user.client.url),
        monkeypatch.setenv("MAPMILL_TOKEN", user.token),
    )
    id = user.finished().id
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.S)[1], {})
    assert id in capsys.readouterr().out


def test_a_damaged_zip_fails_only_its_own_job(server, user):
    with zipfile.ZipFile("side.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("a", os.urandom(500))
    whole = Path("side.zip").read_bytes()
    names = job_file(WORDCOUNT), write("side.zip", whole[:45] + bytes(range(200)) + whole[245:])
    code, side = (user.json("upload", name)[0]["id"] for name in names)
    job = api.NewJob(code, [api.Input(code)], files=[api.SideFile("side", side, unpack=True)])
    assert "not a readable zip" in user.client.wait(user.client.submit(job).id).error.message
    assert [entry["event"] for entry in server.log()].count("local workers started") == 1


def test_results_are_not_saved_under_a_name_that_lies(user):
    id = user.finished().id
    for name in ("out.txt.gz", "out.csv"):
        assert "are .txt files" in user.cli("results", id, "-o", name, status=2).stderr
    user.cli("results", id, "-o", "out.txt")
    assert Path("out.txt").read_text() == "a\t2\nb\t1\n"


def test_a_file_that_storage_has_lost_is_sent_again(server, user):
    (location,) = server.stored(user.json("upload", write("lost.txt", "lost"))[0]["id"])
    if server.bucket:
        server.bucket.client.delete_object(Bucket=server.bucket.name, Key=f"team/{location}")
    else:
        os.unlink(server.data / "storage" / location)
    assert user.cli("run", job_file(WORDCOUNT), "lost.txt", "--on", "server").stdout == "lost\t1\n"


@pytest.mark.slow
def test_endless_tasks_do_not_starve_another_user(team):
    greedy = team.user()
    job_file("import time\ndef mapper(source, line): time.sleep(600)", "endless.py")
    id = greedy.submit("endless.py", write("a", "x"), write("b", "x"))
    wait_until(lambda: [each.state for each in greedy.client.attempts(id)].count("running") == 2)
    team.user().finished()
    assert greedy.client.cancel(id).state == "cancelled"


@pytest.mark.slow
def test_a_worker_keeps_what_it_has_loaded_for_one_job_only(user):
    job_file("""
        import os, uuid, mapmill as mr

        @mr.once
        def model():
            return mr.param("p"), mr.worker_index(), uuid.uuid4().hex

        @mr.batch(size=2)
        def mapper(source, batch):
            yield f"{os.getpid()} {' '.join(map(str, model()))}", len(batch)
    """)
    write("in", "x\n" * 12)
    for given in "ab":
        user.json("run", "job.py", "in", "--split-size", 4, "--param", f"p={given}", "-o", given)
        rows = [line.split() for part in Path(given).glob("part-*") for line in part.open()]
        assert len(rows) >= 6 and {row[1] for row in rows} == {given}
        pids, _, indexes, loads, _ = (set(column) for column in zip(*rows, strict=True))
        assert len(pids) == len(indexes) == len(loads) < 6
