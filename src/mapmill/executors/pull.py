"""The executor of `mr coordinator`: workers on any machine ask it for tasks over HTTP."""

import queue
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mapmill.executors.bundle import write_bundle
from mapmill.executors.desk import Desk
from mapmill.executors.grants import Grant
from mapmill.runner.loop import Engagement
from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged, UsageError, missing_extra
from mapmill.spec.events import Event, Failed
from mapmill.spec.failure import Failure
from mapmill.spec.journal import Admitted, Began
from mapmill.spec.pull import State, Welcome
from mapmill.spec.tasks import Task
from mapmill.storage.base import read_listing

try:
    import uvicorn

    from mapmill.executors.bodies import Connection
    from mapmill.executors.endpoint import Endpoint, token_digest
except ImportError:
    raise missing_extra("server", "mr coordinator") from None

_POLL_S = 0.1
# Workers that started first try every second, and must still get an answer from a quick run.
_LINGER_S = 3
# More workers may join after the run has been planned.
_FEWEST_PLANNED_WORKERS = 2


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    token: str
    # The token was made for this run, so after a restart its workers have no way to learn another.
    token_is_new: bool = False
    cert_file: str | None = None
    key_file: str | None = None

    def bind(self) -> socket.socket:
        try:
            if self.cert_file:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                    self.cert_file, self.key_file
                )
        except OSError as error:
            raise UsageError(
                f"cannot use the certificate {self.cert_file}: {error.strerror}"
            ) from None
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            bound = socket.create_server((self.host, self.port), family=family, backlog=2048)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {self.host}:{self.port}: {error.strerror}"
            ) from None
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return bound


class PullExecutor:
    remote = True
    notes: tuple[str, ...] = ()

    def __init__(
        self,
        listener: Listener,
        workers: int | None,
        memory_bytes: int | None,
        announce: Callable[[str], None],
    ) -> None:
        self._listener, self._planned_workers = listener, workers
        self._memory_bytes, self._announce = memory_bytes, announce
        self._socket = listener.bind()
        self._desk = Desk()
        self._listings: dict[Blob, dict[str, Blob]] = {}
        self._server: uvicorn.Server | None = None

    @property
    def workers(self) -> int:
        joined = sum(list(self._desk.slots_by_worker.values()))
        return self._planned_workers or max(joined, _FEWEST_PLANNED_WORKERS)

    def prepare(self, engagement: Engagement) -> None:
        listener, journal, self._store = self._listener, engagement.journal, engagement.store
        digests = {token_digest(listener.token)}
        if listener.token_is_new:
            journal.commit(Admitted(token_digest(listener.token)))
            digests |= {entry.token_digest for entry in journal.all(Admitted)}
        self._desk.run = journal.all(Began)[0].run
        bundle = f"{engagement.scratch}/job.zip"
        welcome = Welcome(
            self._desk.run,
            write_bundle(engagement, bundle, listener.key_file or listener.cert_file),
            self._memory_bytes,
        )
        config = uvicorn.Config(
            Endpoint(self._desk, digests, welcome, bundle).app,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            http=Connection,
            loop="asyncio",
            timeout_keep_alive=120,
            ssl_certfile=listener.cert_file,
            ssl_keyfile=listener.key_file,
        )
        self._server = uvicorn.Server(config)
        threading.Thread(target=self._server.run, args=([self._socket],), daemon=True).start()
        host = f"[{listener.host}]" if ":" in listener.host else listener.host
        scheme = "https" if listener.cert_file else "http"
        self._announce(f"{scheme}://{host}:{self._socket.getsockname()[1]}")

    def has_room(self) -> bool:
        return self._desk.has_room()

    def start(self, task: Task) -> None:
        manifests = task.manifests()
        try:
            self._listings = {
                each: self._listings.get(each) or self._listing(each) for each in manifests
            }
        except Damaged as error:
            self._desk.events.put(Failed(task.attempt, Failure(str(error), damaged=error.location)))
            return
        own = {blob.location: blob for blob in (*task.blobs(), *manifests)}
        self._desk.offer(Grant(task, [own, *self._listings.values()], self._store))

    def _listing(self, manifest: Blob) -> dict[str, Blob]:
        return {blob.location: blob for blob in read_listing(self._store, manifest)}

    def cancel(self, attempt: str) -> None:
        self._desk.revoke(attempt)

    def wait(self, waiting_tasks: int) -> list[Event]:
        events = []
        with suppress(queue.Empty):
            events.append(self._desk.events.get(timeout=_POLL_S))
            events += (self._desk.events.get_nowait() for _ in range(self._desk.events.qsize()))
        return [event for event in events if event]

    def stop(self) -> None:
        self._desk.revoke_all()

    def conclude(self, state: State, message: str = "") -> None:
        """Tell the workers how the run has ended, and go on answering until they can all know."""
        if self._server is None:
            return
        self._desk.conclude(state, message)
        with suppress(KeyboardInterrupt):
            time.sleep(_LINGER_S)
            while not self._desk.all_told():
                time.sleep(_POLL_S)
