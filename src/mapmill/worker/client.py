"""A worker's HTTP client for its coordinator, and its downloads of jobs' code and side files."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError

from mapmill.spec import wire
from mapmill.spec.errors import StorageError, UsageError
from mapmill.spec.failure import printable, shorten
from mapmill.spec.job import Access, RunSpec
from mapmill.spec.protocol import PYTHON, Heartbeat, Instructions, Join, JoinedJob, JoinedPool
from mapmill.spec.units import MB
from mapmill.spec.version import VERSION
from mapmill.storage.archives import unzip
from mapmill.storage.http import Transient, send
from mapmill.storage.local import os_errors
from mapmill.storage.retry import backoff, retry

T = TypeVar("T")
_LONGEST_PAUSE_S = 1
# How many jobs stay cached that no slot serves now, since a slot may return to them.
_KEPT_UNUSED = 4


class TokenRefused(UsageError):
    """The coordinator has answered 401."""


class CoordinatorClient:
    """Makes the calls of the worker protocol, retrying until `patience_s` passes unanswered."""

    def __init__(
        self, access: Access, token: str, patience_s: float, say: Callable[[str], None]
    ) -> None:
        self.access, self._patience_s, self._say = access, patience_s, say
        self._headers = {"Authorization": f"Bearer {token}"}
        self._answered_s = time.monotonic()
        self._said_waiting = False

    def with_token(self, token: str) -> "CoordinatorClient":
        return CoordinatorClient(self.access, token, self._patience_s, self._say)

    def _send(self, method: str, path: str, message: object = None) -> BaseHTTPResponse:
        url, body = self.access.url, None if message is None else wire.encode(message)
        try:
            response = send(
                method, url + path, body, self._headers, self.access.ca_file, stream=not body
            )
        except Transient as error:
            if time.monotonic() - self._answered_s > self._patience_s:
                raise StorageError(
                    f"gave up on the coordinator after {self._patience_s:g} s: {error}"
                ) from None
            if not self._said_waiting:
                self._said_waiting = True
                self._say(f"Waiting for the coordinator: {error}.")
            raise
        self._answered_s, self._said_waiting = time.monotonic(), False
        if response.status == 401:
            raise TokenRefused(f"{url} refuses the token: set MAPMILL_TOKEN to the coordinator's")
        if response.status not in (200, 410):
            text = printable(shorten(response.data.decode(errors="replace")))
            raise UsageError(
                text if response.status == 409 else f"{url} answers {response.status}: {text}"
            )
        return response

    def _post(self, path: str, message: object, kind: Any) -> Any:
        data = self._send("POST", path, message).data
        try:
            return wire.decode(data, kind)
        except ValueError:
            raise UsageError(
                f"{self.access.url} is not a coordinator of this version of Mapmill"
            ) from None

    def join(self, worker: str, slots: int) -> JoinedJob | JoinedPool:
        join = Join(VERSION, PYTHON, worker, slots)
        return _retried(lambda: self._post("/v1/join", join, JoinedJob | JoinedPool))  # type: ignore[no-any-return]

    def offer(self, slot: str) -> str:
        """Return the token of a job for this idle slot, or "" if the long poll ends without one."""
        return str(_retried(lambda: self._post("/v1/offer", slot, str)))

    def report(self, heartbeat: Heartbeat) -> Instructions:
        return _retried(lambda: self.report_once(heartbeat))

    def report_once(self, heartbeat: Heartbeat) -> Instructions:
        return self._post("/v1/report", heartbeat, Instructions)  # type: ignore[no-any-return]

    def download_artifact(self, number: int, path: str) -> bool:
        """Return False if the run is already over."""
        return _retried(lambda: self._download(number, path))

    def _download(self, number: int, path: str) -> bool:
        try:
            with (
                self._send("GET", f"/v1/job/{number}") as response,
                os_errors("write", path),
                open(path, "wb") as file,
            ):
                shutil.copyfileobj(response, file, MB)
                return response.status == 200
        except HTTPError as error:
            raise Transient(error) from None


def _retried(request: Callable[[], T]) -> T:
    """There is no deadline here: `_send` raises StorageError once patience has run out."""
    return retry(request, Transient, backoff(0.05, _LONGEST_PAUSE_S, growth=1.3))


@dataclass
class JobArtifacts:
    """A local folder for one job's artifacts, with a count of the slots that use it."""

    folder: str
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    spec: RunSpec | None = None

    def fetch(self, client: CoordinatorClient, joined: JoinedJob) -> RunSpec | None:
        """The run's spec with local paths, or None if the run is already over."""
        with self.lock:
            self.spec = self.spec or self._download(client, joined)
            return self.spec

    def _download(self, client: CoordinatorClient, joined: JoinedJob) -> RunSpec | None:
        download = f"{self.folder}/download"
        for number, artifact in enumerate(joined.artifacts):
            if not client.download_artifact(number, download):
                return None
            path = f"{self.folder}/{artifact.path}"
            with os_errors("write in", self.folder):
                if artifact.unpack:
                    unzip(download, path, "the job's code or a --file")
                    os.unlink(download)
                else:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    # A side file may be a script, and a server does not keep modes.
                    os.chmod(download, 0o700)
                    os.replace(download, path)
        return joined.spec.under(self.folder)


class ArtifactCache:
    """A shared worker's `JobArtifacts` by run. The least recently used are evicted first."""

    def __init__(self, folder: str) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._by_run: dict[str, JobArtifacts] = {}

    def acquire(self, run: str) -> JobArtifacts:
        with self._lock, os_errors("write in", self._folder):
            artifacts = self._by_run.pop(run, None) or JobArtifacts(
                tempfile.mkdtemp(dir=self._folder)
            )
            artifacts.users += 1
            self._by_run[run] = artifacts
            return artifacts

    def release(self, run: str, run_is_over: bool) -> None:
        with self._lock:
            self._by_run[run].users -= 1
            if run_is_over and not self._by_run[run].users:
                self._remove(run)
        self.evict_unused(_KEPT_UNUSED)

    def evict_unused(self, kept: int = 0) -> None:
        with self._lock:
            unused = [
                run for run, artifacts in reversed(self._by_run.items()) if not artifacts.users
            ]
            for run in unused[kept:]:
                self._remove(run)

    def _remove(self, run: str) -> None:
        shutil.rmtree(self._by_run.pop(run).folder, ignore_errors=True)
