"""A server on PostgreSQL, Ceph and an OIDC provider: latency, polling and a rush of jobs.

Needs `make services`. Clients, server, workers and services share this machine.
"""

import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

import psycopg
import urllib3

from benchmarks.datasets import DataCache, Dataset
from benchmarks.engines import ROOT
from mapmill.spec import api

sys.path.append(str(ROOT / "tests"))

from identity import Realm
from postgres import Postgres
from servers import Server
from services import Bucket, start_s3
from support import Processes, cli

JOB = ROOT / "benchmarks" / "jobs" / "wordcount.py"
USERS, STORED_JOBS, RUSH, CLIENTS = 5, 10_000, 200, 50
# As often as `mr status --watch` asks. Each client also lists its jobs each time.
POLL_S, POLLING_S = 0.5, 20


def uploaded(user, books: Path) -> api.NewJob:
    code = user.json("upload", "--code", JOB)[0]["id"]
    return api.NewJob(code, [api.Input(file["id"]) for file in user.json("upload", books)])


def results_of(user, id: str) -> bytes:
    assert user.client.wait(id).state == "succeeded"
    files = [file for page in user.client.results(id) for file in page.items]
    return b"".join(urllib3.request("GET", file.url).data for file in files)


def small_job_s(user, job: api.NewJob, expected: bytes) -> float:
    time.sleep(1)  # Until workers wait again.
    started_s = time.perf_counter()
    assert results_of(user, user.client.submit(job).id) == expected
    return time.perf_counter() - started_s


def rush_s(users, jobs: list[api.NewJob], expected: bytes) -> float:
    started_s, turns = time.perf_counter(), list(zip(users, jobs, strict=True)) * (RUSH // USERS)
    with ThreadPoolExecutor(RUSH) as pool:
        ids = list(pool.map(lambda turn: turn[0].client.submit(turn[1]).id, turns))
    for (user, _), id in zip(turns, ids, strict=True):
        assert results_of(user, id) == expected
    return time.perf_counter() - started_s


def store_copies(database: str) -> None:
    """Copy the rows of the jobs that have run until there are enough."""
    with psycopg.connect(database, autocommit=True) as connection:
        columns = [each.name for each in connection.execute("select * from jobs").description]
        kept = ", ".join(set(columns) - {"seq", "id", "idempotency_key"})
        connection.execute(
            f"insert into jobs (id, {kept}) select left(md5(id || n), 12), {kept} "
            f"from generate_series(1, {STORED_JOBS // RUSH}) n, jobs"
        )


def polling_ms(users) -> dict[str, list[float]]:
    times_ms: dict[str, list[float]] = {"status": [], "list": []}
    known = [[job.id for job in user.client.jobs()] for user in users]

    def poll(number: int) -> None:
        user, chance = users[number % USERS], random.Random(number)
        http = urllib3.PoolManager(headers={"Authorization": f"Bearer {user.token}"})
        url, due_s = f"{user.client.url}/api/v1/jobs", time.monotonic() + chance.random() * POLL_S
        for _ in range(int(POLLING_S / POLL_S)):
            time.sleep(max(due_s - time.monotonic(), 0))
            due_s += POLL_S
            for kind, path in (
                ("status", "/" + chance.choice(known[number % USERS])),
                ("list", ""),
            ):
                started_s = time.perf_counter()
                assert http.request("GET", url + path).status == 200
                times_ms[kind].append((time.perf_counter() - started_s) * 1000)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(poll, range(CLIENTS)))
    return times_ms


def main() -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    books = DataCache(ROOT / "benchmarks" / "data", 1, 1.0).fetch(Dataset("books"))
    expected = cli("run", JOB, books).stdout.encode()
    with tempfile.TemporaryDirectory() as name, Processes(name) as stack:
        folder, database = Path(name), Postgres(stack).new_database()
        parts = {"bucket": Bucket(start_s3(folder, stack)), "realm": Realm(folder, stack)}
        server = Server(stack.start, data=folder / "data", database=database, **parts).launch()
        users = [server.user() for _ in range(USERS)]
        jobs = [uploaded(user, books) for user in users]
        small_s = median(small_job_s(users[0], jobs[0], expected) for _ in range(5))
        print("| Server | Measured | Target |\n|---|---|---|")
        print(f"| Small word count, submit to results | {small_s:.2f} s | under 2 s |")
        took_s = rush_s(users, jobs, expected)
        print(f"| {RUSH} of them at once by {USERS} users | all right, in {took_s:.0f} s | |")
        store_copies(database)
        for kind, times_ms in polling_ms(
            [server.user(u.client.account().name) for u in users]
        ).items():
            p99_ms = quantiles(times_ms, n=100)[-1]
            print(f"| {kind}, p99 of {len(times_ms):,} requests | {p99_ms:.0f} ms | 100 ms |")


if __name__ == "__main__":
    main()
