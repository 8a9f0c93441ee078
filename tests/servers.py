"""A running `mr server`, on its embedded parts or on real ones, and its users."""

import json
import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from services import Bucket
from support import WORDCOUNT, Processes, cli, free_port, job_file, wait_until, write

import mapmill as mr

KINDS = ["embedded", pytest.param("real", marks=pytest.mark.slow)]


class User:
    def __init__(self, server, token):
        self.token, self.client = token, mr.Client(server.url, token)
        self.env = {**os.environ, "MAPMILL_SERVER": server.url, "MAPMILL_TOKEN": token}
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(
            base_url=f"{server.url}/api/v1", headers=headers, timeout=60, trust_env=False
        )

    def cli(self, *arguments, **options):
        return cli(*arguments, env=self.env, **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def submit(self, *arguments):
        arguments = arguments or (job_file(WORDCOUNT), write("in.txt", "a b a"))
        return self.cli("submit", *arguments).stdout.strip()

    def finished(self, *arguments, state="succeeded"):
        job = self.client.wait(self.submit(*arguments))
        assert job.state == state, job
        return job


class Server:
    def __init__(self, start, *options, database=None, bucket=None, realm=None, data=None, env=()):
        self._start, self.bucket, self.realm = start, bucket, realm
        self.data = Path(data or tempfile.mkdtemp(dir=os.getcwd()))
        self.url = f"http://127.0.0.1:{free_port()}"
        self.env = {
            **os.environ,
            "MAPMILL_TOKEN": "test-token",
            **(bucket.env if bucket else {}),
            **dict(env),
        }
        self.options = ["--data", self.data, "--listen", self.url[7:], "--workers", 2]
        self.options += ["--database-url", database] if database else []
        self.options += ["--storage", f"{bucket.url}/team"] if bucket else []
        self.options += ["--oidc-issuer", realm.issuer, "--trust-users"] if realm else []
        self.options += options
        self.process = None

    def launch(self, ready=True):
        self.process = self._start("server", *self.options, env=self.env)
        wait_until(lambda: self.status("/readyz" if ready else "/healthz") == 200)
        return self

    def status(self, path):
        assert self.process.poll() is None, self.process.said()
        with suppress(httpx.TransportError):
            return httpx.get(self.url + path, trust_env=False, timeout=30).status_code

    def kill(self):
        self.process.kill()
        self.process.wait()

    def user(self, login=None):
        if not self.realm:
            return User(self, "test-token")
        return User(self, self.realm.token(login or f"user-{uuid.uuid4().hex[:8]}"))

    def stored(self, part=""):
        """The locations in its storage that hold this text, and those of unfinished uploads."""
        if self.bucket:
            uploads = self.bucket.client.list_multipart_uploads(Bucket=self.bucket.name).get(
                "Uploads", []
            )
            found = [
                key.removeprefix("team/")
                for key in self.bucket.keys() + [u["Key"] for u in uploads]
            ]
        else:
            root = self.data / "storage"
            found = [
                os.path.relpath(f"{at}/{name}", root)
                for at, _, names in os.walk(root)
                for name in names
            ]
        return sorted(location for location in found if part in location)

    def log(self):
        return [json.loads(line) for line in self.process.said().splitlines()]


def real_parts(request):
    return {
        "database": request.getfixturevalue("postgres").new_database(),
        "bucket": Bucket(request.getfixturevalue("s3_server")),
        "realm": request.getfixturevalue("realm"),
    }


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Servers by their kind, each started when it is first wanted."""
    with Processes(tmp_path_factory.mktemp("servers")) as processes:
        running = {}

        def get(kind, request):
            if kind not in running:
                parts = real_parts(request) if kind == "real" else {}
                data = tmp_path_factory.mktemp("data")
                running[kind] = Server(processes.start, data=data, **parts).launch()
            return running[kind]

        yield get
        for each in running.values():
            assert [entry for entry in each.log() if entry["level"] == "error"] == []


@pytest.fixture(params=KINDS)
def server(request, servers):
    return servers(request.param, request)


@pytest.fixture
def team(request, servers):
    return servers("real", request)


@pytest.fixture
def user(server):
    return server.user()


@pytest.fixture(params=KINDS)
def own_server(request, start):
    """Makes a server that is this test's alone."""
    parts = real_parts(request) if request.param == "real" else {}
    return lambda *options, **more: Server(start, *options, **parts | more)
