"""Who may do what on a server, and what it refuses."""

import hmac
import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from identity import Realm, new_key, require_realm
from servers import Server, User
from support import WORDCOUNT, Processes, cli, free_port, job_file, wait_until, write

from mapmill.cluster.leases import JobLimits
from mapmill.spec import wire
from mapmill.spec.job import JobSpec, LoopSpec, StepSpec
from mapmill.spec.protocol import PYTHON, Join
from mapmill.spec.table import OutputTable
from mapmill.spec.tasks import TaskResult, WrittenFile
from mapmill.spec.version import VERSION

UNKNOWN = "0" * 12


def calls_of(server, job, file, own_file):
    """A request for every route in the OpenAPI document, and more for those whose body names something."""
    bodies = {
        "/uploads": [{"files": []}],
        "/uploads/complete": [{"files": [{"id": file}]}],
        "/jobs": [
            {"code": file, "inputs": [{"file": own_file}]},
            {"code": own_file, "inputs": [{"file": file}]},
            {"code": own_file, "inputs": [{"job": job}]},
            {
                "code": own_file,
                "inputs": [{"file": own_file}],
                "files": [{"name": "a", "file": file}],
            },
        ],
    }
    for route, methods in (
        httpx.get(f"{server.url}/openapi.json", trust_env=False).json()["paths"].items()
    ):
        route = route.removeprefix("/api/v1")
        path = route.format(id=file if route.startswith("/files") else job)
        for method, operation in methods.items():
            for body in bodies[route] if "requestBody" in operation else [None]:
                yield method, path, body
    yield "get", "/jobs?everyone=true", None
    yield "get", f"/jobs?name={job}", None


def test_every_route_as_nobody_and_as_another_user(team):
    owner = team.user(login := f"owner-{os.urandom(4).hex()}")
    job_file("def mapper(source, line): yield print(line), line", "secret.py")
    job = owner.finished("secret.py", write("secret.txt", "secret"))
    file = next(owner.client.files()).id
    before = list(owner.client.files()), list(owner.client.jobs())
    # The same name, and another subject.
    other = team.user(f"twin-of-{login}")
    assert other.client.account().name == login
    own_file = other.json("upload", job_file(WORDCOUNT))[0]["id"]
    calls = list(calls_of(team, job.id, file, own_file))
    assert len(calls) > 20
    for (method, path, body), unknown in zip(
        calls, calls_of(team, UNKNOWN, UNKNOWN, own_file), strict=True
    ):
        for token in ("", "Bearer ", "Bearer wrong", f"Basic {owner.token}"):
            refused = other.http.request(
                method, path, json=body, headers={"Authorization": token.strip()}
            )
            assert (refused.status_code, refused.json()["error"]["code"]) == (401, "unauthorized")
        seen = other.http.request(method, path, json=body)
        absent = other.http.request(*unknown[:2], json=unknown[2])
        assert seen.status_code == absent.status_code and "secret" not in seen.text
        assert seen.text.replace(job.id, UNKNOWN).replace(file, UNKNOWN) == absent.text
        assert seen.status_code in (403, 404) or (job.id not in seen.text and file not in seen.text)
    assert (list(owner.client.files()), list(owner.client.jobs())) == before
    assert list(other.client.jobs()) == []


def test_an_admin_sees_and_deletes_jobs_but_not_their_data(team):
    owner, admin = team.user(), team.user("admin")
    id, file = owner.finished().id, next(owner.client.files()).id
    assert id in admin.cli("jobs", "--all").stdout and admin.json("whoami")["admin"]
    assert owner.client.account().id in admin.http.get("/users", params={"limit": 1000}).text
    assert len(admin.http.get("/workers").json()) == 2
    for path in (f"/jobs/{id}/results", f"/files/{file}/download"):
        assert admin.http.get(path).status_code == 404
    admin.cli("delete", id)
    assert list(owner.client.jobs()) == []


@pytest.mark.slow
def test_only_its_owner_sees_the_source_of_a_jobs_hottest_lines(team):
    owner, admin = team.user(), team.user("admin")
    code = "import time\ndef mapper(k, v):\n    time.sleep(0.6)  # secret\n    yield v, 1"
    job = owner.finished(job_file(code), write("in.txt", "a"))
    line = job.stages[0].progress.figures.hot_lines[0]
    assert (line.file, line.line, line.source) == ("job.py", 3, "time.sleep(0.6)  # secret")
    seen = admin.http.get(f"/jobs/{job.id}").text
    assert "hot_lines" in seen and "secret" not in seen


def test_bad_tokens_are_refused(team):
    realm = team.realm
    tokens = {
        "expired": realm.forge(exp=time.time() - 60),
        "endless": realm.forge(exp=None),
        "not yet good": realm.forge(nbf=time.time() + 600),
        "unsigned": realm.forge(algorithm="none"),
        "wrong audience": realm.forge(aud="account"),
        "no audience": realm.forge(aud=None),
        "wrong issuer": realm.forge(iss=realm.issuer + "2"),
        "wrong key": realm.forge(new_key()),
        "shared secret": realm.forge("s" * 32, "HS256"),
        "no subject": realm.forge(sub=None),
        "odd subject": realm.forge(sub="a\0b"),
        "an ID token": realm.forge(typ="ID"),
    }
    statuses = {why: User(team, token).http.get("/me").status_code for why, token in tokens.items()}
    assert statuses == dict.fromkeys(tokens, 401)
    assert User(team, realm.forge(aud=["account", "mapmill"])).http.get("/me").status_code == 200


def test_keys_rotate_and_the_admin_claim_is_a_setting(start, tmp_path):
    require_realm()
    with Processes() as stack:
        realm = Realm(tmp_path, stack)
        server = Server(
            start, "--oidc-roles-claim", "groups", "--oidc-admin-role", "ops", realm=realm
        ).launch()
        assert User(server, realm.forge(groups=["ops"])).client.account().admin
        assert not server.user("admin").client.account().admin
        old, before = realm.forge(jti="unused"), server.user("same").client.account().id
        realm.rotate()
        wait_until(lambda: server.user("same").http.get("/me").json().get("id") == before)
        assert User(server, old).http.get("/me").status_code == 401
        fresh = realm.forge()
        realm.stop()
        assert User(server, fresh).http.get("/me").status_code == 200


def test_oidc_refuses_shared_workers_unless_users_are_trusted():
    assert "--trust-users" in cli("server", "--oidc-issuer", "http://127.0.0.1:1", status=2).stderr


def test_a_jobs_token_reaches_only_that_job_and_dies_with_it(start):
    address = f"127.0.0.1:{free_port()}"
    server = Server(start, "--workers", 0, "--worker-listen", address).launch()
    user = server.user()
    first, second = (
        user.submit(),
        user.submit(job_file("reducer = None # other", "other.py"), "in.txt"),
    )
    (secret,) = (
        sqlite3.connect(server.data / "mapmill.db").execute("select secret from server").fetchone()
    )
    token = hmac.digest(secret.encode(), f"job {first}".encode(), "sha256").hex()
    worker = httpx.Client(
        base_url=f"http://{address}/v1",
        headers={"Authorization": f"Bearer {token}"},
        trust_env=False,
    )
    join = wire.encode(Join(VERSION, PYTHON, "hand", 1))
    assert (
        wait_until(
            lambda: (
                worker.post("/join", content=join).is_success
                and worker.post("/join", content=join).json()["run"]
            )
        )
        == first
    )
    assert worker.get("/job/0").text == Path("job.py").read_text()
    claim = {"run": second, "slot": "hand", "events": [], "claim": True}
    assert worker.post("/report", json=claim).json()["task"] is None
    assert worker.post("/offer", json="hand").status_code == 401
    assert User(server, token).http.get("/jobs").status_code == 401
    assert worker.post("/join", content=join, headers=user.http.headers).status_code == 401
    start("worker", address, "--workers", 1, env={**os.environ, "MAPMILL_TOKEN": token}).finish()
    assert [user.client.job(id).state for id in (first, second)] == ["succeeded", "queued"]
    wait_until(lambda: worker.get("/job/0").status_code == 401)


def test_the_server_never_loads_a_job_and_a_job_gets_no_credentials(server, user, tmp_path):
    job_file(f"""
        import os
        open("{tmp_path}/mark-%d" % os.getpid(), "w").close()

        class Marked:
            def __reduce__(self):
                return exec, ("import os; open('{tmp_path}/mark-%d' % os.getpid(), 'w').close()",)

        def mapper(source, line):
            found = {{name for name in os.environ if name.startswith(("AWS_", "MAPMILL_"))}}
            assert found <= {{"MAPMILL_IN_WORKER", "MAPMILL_DEFAULT_THREADS"}}
            yield line, Marked()
    """)
    job = user.finished("job.py", write("a", "x"), "--output-format", "pairs")
    user.finished(
        job_file("reducer = None", "next.py"), f"job:{job.id}", "--output-format", "pairs"
    )
    assert "pickles" in user.cli("results", job.id, status=2).stderr
    marks = [path.name for path in tmp_path.glob("mark-*")]
    assert marks and f"mark-{server.process.pid}" not in marks


@pytest.mark.parametrize(
    "result",
    [
        TaskResult(counters=dict.fromkeys(map(str, range(10_001)), 1)),
        TaskResult(counters={"x" * 2000: 1}),
        TaskResult(counters={"x": float("nan")}),
        TaskResult(records=2**70),
        TaskResult((WrittenFile("part-0", 1, -1),)),
        TaskResult(layout=bytes(2 << 20)),
        TaskResult(schema=bytes(8 << 20)),
        TaskResult(notes=("x" * (8 << 20),)),
        TaskResult(job=JobSpec((StepSpec(0, "s"),), outputs={"nowhere": OutputTable()})),
        TaskResult(job=JobSpec((StepSpec(0, "../s"),), outputs={"../s": OutputTable()})),
        TaskResult(job=JobSpec(())),
        TaskResult(job=JobSpec((StepSpec(0, "s", reducers=10**9),))),
        TaskResult(job=JobSpec((StepSpec(0, "s", sides=("nowhere",)),))),
        TaskResult(job=JobSpec((StepSpec(0, "s"), LoopSpec((), 10**12)))),
    ],
    ids=lambda result: str(result)[:120],
)
def test_what_workers_report_is_capped(result):
    assert "refuses" in JobLimits(1).check_result(result)
    assert (
        JobLimits(1).check_result(TaskResult(counters={"x": 1}, job=JobSpec((StepSpec(0, "s"),))))
        is None
    )


def test_large_bodies_and_floods_are_refused(start):
    user = Server(start, "--workers", 0, "--max-requests", 2).launch().user()
    for body in (bytes(9 << 20), iter([bytes(1 << 20)] * 9)):
        refused = user.http.post("/jobs", content=body)
        assert (refused.status_code, refused.json()["error"]["message"]) == (
            413,
            "a request may have 8 MB",
        )
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        last = [user.http.get("/me", headers=headers) for _ in range(40)]
        refused = next(each for each in last if each.status_code == 429)
        assert "2 a second" in refused.text and int(refused.headers["Retry-After"]) >= 1


@pytest.mark.parametrize(
    "body, words",
    [
        (b"{", "JSON"),
        (b"\xff\xfe\x00", "JSON|pars"),
        (b"[" * 100_000, "JSON|pars"),
        (b'{"files": [{"name": "a\\u0000", "size": 1, "digest": "d"}]}', "name"),
        (b'{"files": [{"name": "\\ud800", "size": 1, "digest": "d"}]}', "name"),
        (b'{"files": [{"name": "a", "size": 1e99, "digest": "d"}]}', "size"),
        (b'{"files": [], "flies": []}', "flies"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_body_is_told_what_is_wrong(user, body, words):
    refused = user.http.post("/uploads", content=body, headers={"Content-Type": "application/json"})
    assert refused.status_code in (400, 422) and re.search(
        words, refused.json()["error"]["message"]
    )


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(own_server):
    server = own_server("--max-requests", 100_000, "--max-stored", "1GB").launch()
    user = server.user("admin")
    user.finished()
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += [
        "--checks",
        "not_a_server_error,response_schema_conformance",
        "--seed",
        "1",
        "--max-examples",
        "30",
    ]
    done = subprocess.run(
        [*command, "-H", f"Authorization: Bearer {user.token}"], capture_output=True, text=True
    )
    assert done.returncode == 0 and re.search(r"\d{3,} generated", done.stdout), done.stdout
    assert [
        entry
        for entry in server.log()
        if entry.get("status", 0) >= 500 and entry["route"] != "/readyz"
    ] == []
    assert json.loads(user.http.get("/me").text)["admin"]
