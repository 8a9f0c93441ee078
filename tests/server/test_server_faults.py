"""A server, its database or its storage goes away, and no job is lost."""

import os
import signal
import time
from contextlib import ExitStack

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from coordinators import Gated
from postgres import PROGRAMS, Postgres
from servers import Server
from services import Bucket, Relay, require
from support import cli, is_running, tree, wait_until

from mapmill.server.db.database import Database
from mapmill.server.db.schema import metadata
from mapmill.server.errors import LeadershipLost

pytestmark = pytest.mark.slow


@pytest.fixture
def gated():
    gated = Gated()
    gated.expected = gated.undisturbed()
    return gated


def ends_right(user, id, gated):
    assert user.client.wait(id).state == "succeeded"
    user.cli("results", id, "-o", "out", "--overwrite")
    assert tree("out") == gated.expected


def held_in_reduce(server, gated):
    gated.hold("r0")
    user = server.user("owner")
    id = user.submit("job.py", "in")
    gated.reached("r0")
    wait_until(lambda: user.client.job(id).activity == "reduce: 2 of 3 tasks")
    return user, id


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    url = (
        request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    )
    return lambda: Database(url, tmp_path)


def test_migrations_give_the_schema_and_a_successor_ends_the_right_to_write(database):
    first, second = database(), database()
    first.take_over(), second.take_over()
    with second.write() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    with pytest.raises(LeadershipLost), first.write():
        pass
    assert first.secret == second.secret


def test_after_kill_9_every_job_goes_on_and_no_finished_task_is_redone(own_server, gated):
    server = own_server("--max-running-jobs", 1, env=gated.env).launch()
    user, id = held_in_reduce(server, gated)
    waiting, task = user.submit("job.py", "in"), gated.pids("r0")[0]
    server.kill()
    wait_until(lambda: not is_running(task))
    server.launch()
    gated.reached("r0", 2)
    assert (gated.calls("m"), gated.calls("r")) == (4, 4)
    gated.release("r0")
    ends_right(user, id, gated), ends_right(user, waiting, gated)
    assert (
        sorted(each.state for each in user.client.attempts(id)) == ["stopped"] + ["succeeded"] * 8
    )
    wait_until(lambda: len(server.stored(id)) == 3)


def test_a_second_server_waits_and_takes_over(own_server, gated):
    first = own_server(env=gated.env).launch()
    second = own_server(env=gated.env, data=first.data).launch(ready=False)
    _, id = held_in_reduce(first, gated)
    wait_until(lambda: "another server leads" in second.process.said())
    assert second.status("/readyz") == second.status("/api/v1/jobs") == 503
    first.kill()
    gated.release("r0")
    wait_until(lambda: second.status("/readyz") == 200)
    ends_right(second.user("owner"), id, gated)
    assert gated.calls("m") == 4


def test_a_frozen_server_is_replaced_and_gives_up_when_it_wakes(start, postgres, gated):
    parts = {"database": postgres.new_database(), "env": gated.env}
    first = Server(start, **parts).launch()
    second = Server(start, **parts, data=first.data).launch(ready=False)
    _, id = held_in_reduce(first, gated)
    first.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: second.status("/readyz") == 200)
    gated.release("r0")
    ends_right(second.user(), id, gated)
    first.process.send_signal(signal.SIGCONT)
    assert "another server has taken over" in first.process.finish(1)
    ends_right(second.user(), id, gated)


def test_local_workers_that_die_are_replaced(start, gated):
    server = Server(start, env=gated.env).launch()
    user, id = held_in_reduce(server, gated)
    os.kill(next(entry["pid"] for entry in server.log() if "pid" in entry), signal.SIGTERM)
    gated.reached("r0", 2)
    gated.release("r0")
    ends_right(user, id, gated)


def outlasts(server, gated, go_away, come_back):
    gated.hold("m0")
    user = server.user()
    running, queued = (user.submit("job.py", "in") for _ in range(2))
    gated.reached("m0")
    go_away()
    gated.release("m0")
    assert server.status("/readyz") == 503 and server.status("/healthz") == 200
    body = {"files": [{"name": "a", "size": 1, "digest": "d"}]}
    assert user.http.post("/uploads", json=body).json()["error"]["code"] == "unavailable"
    time.sleep(60)
    come_back()
    ends_right(user, running, gated), ends_right(user, queued, gated)
    assert [entry for entry in server.log() if entry["level"] == "error"] == []


def test_the_database_goes_away_for_a_minute(start, gated):
    require(PROGRAMS, "PostgreSQL")
    with ExitStack() as stack:
        postgres = Postgres(stack)
        server = Server(
            start, "--max-running-jobs", 1, database=postgres.new_database(), env=gated.env
        )
        outlasts(server.launch(), gated, postgres.stop, postgres.start)
    assert gated.calls("m") == 8


def test_s3_goes_away_for_a_minute(start, gated, s3_server):
    relay = Relay(s3_server)
    env = {**gated.env, "AWS_ENDPOINT_URL": relay.url}
    server = Server(start, "--max-running-jobs", 1, bucket=Bucket(s3_server), env=env)
    outlasts(server.launch(), gated, relay.cut, lambda: setattr(relay, "down", False))


@pytest.mark.parametrize(
    "option, value, words",
    [("--database-url", "mysql://u:hunter2@h/d", "postgresql://"), ("--storage", "here", "s3://")],
)
def test_a_wrong_setting_is_named(option, value, words):
    said = cli("server", "--listen", "127.0.0.1:0", option, value, status=2).stderr
    assert words in said and "hunter2" not in said


def test_a_database_that_does_not_exist_is_not_waited_for(postgres):
    call = ["--listen", "127.0.0.1:0", "--database-url", postgres.new_database() + "x"]
    assert "does not exist" in cli("server", *call, status=1).stderr
