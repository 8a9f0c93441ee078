"""A real PostgreSQL on loopback."""

import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import ExitStack

import psycopg
import pytest
from services import require
from support import free_port

PROGRAMS = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=shutil.which("initdb"))


class Postgres:
    def __init__(self, stack):
        # Not pytest's folder, which the postgres user cannot enter.
        self._folder, self.port = stack.enter_context(tempfile.TemporaryDirectory()), free_port()
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            "initdb",
            "--username=postgres",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        )
        self.start()
        stack.callback(self.stop, check=False)

    def _run(self, program, *arguments, check=True):
        command = [os.path.join(os.path.dirname(PROGRAMS), program), "--pgdata=data", *arguments]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=check, stdout=subprocess.DEVNULL
        )

    def start(self):
        self._run(
            "pg_ctl",
            "start",
            "--log=log",
            f"--options=-h 127.0.0.1 -p {self.port} -k {self._folder}",
        )

    def stop(self, check=True):
        self._run("pg_ctl", "stop", "--mode=immediate", check=check)

    def new_database(self):
        server, name = f"postgresql://postgres@127.0.0.1:{self.port}", f"d{uuid.uuid4().hex}"
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return f"{server}/{name}"


@pytest.fixture(scope="session")
def postgres():
    require(PROGRAMS, "PostgreSQL")
    with ExitStack() as stack:
        yield Postgres(stack)
