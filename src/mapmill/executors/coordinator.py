"""The executor of `mr coordinator`: one run, with a listener of its own."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from mapmill.executors.bundle import write_bundle
from mapmill.executors.desk import TaskBroker
from mapmill.executors.endpoint import WorkerEndpoint, token_digest
from mapmill.executors.listener import Listener
from mapmill.executors.pull import POLL_S, RemoteExecutor
from mapmill.runner.loop import RunContext
from mapmill.spec.blob import Blob
from mapmill.spec.journal import RunStarted, TokenAdmitted
from mapmill.spec.pull import Artifact, JoinedJob, State

# Workers that started first try every second, and must still get an answer from a quick run.
_LINGER_S = 3


@dataclass(frozen=True)
class Token:
    text: str
    # It was made for this run, so after a restart its workers have no way to learn another.
    is_new: bool


class Coordinator(RemoteExecutor):
    def __init__(
        self,
        listener: Listener,
        token: Token,
        workers: int | None,
        memory_bytes: int | None,
        announce: Callable[[], None],
    ) -> None:
        self._endpoint = WorkerEndpoint()
        super().__init__(TaskBroker(self._endpoint.tickets), workers)
        self._listener, self._token = listener, token
        self._memory_bytes, self._announce = memory_bytes, announce
        self.page: Callable[[], str] = str
        # Whoever knows it may look, and do nothing else.
        self.page_path = f"/watch/{secrets.token_urlsafe(16)}"
        self._endpoint.app.add_route(self.page_path, self._show)

    def _show(self, request: Request) -> Response:
        return HTMLResponse(self.page(), headers={"Cache-Control": "no-store"})

    def prepare(self, run_context: RunContext) -> None:
        super().prepare(run_context)
        listener, journal, digests = (
            self._listener,
            run_context.journal,
            {token_digest(self._token.text)},
        )
        if self._token.is_new:
            journal.commit(TokenAdmitted(*digests))
            digests |= {entry.token_digest for entry in journal.all(TokenAdmitted)}
        bundle = f"{run_context.scratch}/job.zip"
        spec = write_bundle(run_context, bundle, listener.key_file or listener.cert_file)
        welcome = JoinedJob(
            journal.all(RunStarted)[-1].run, spec, (Artifact(".", True),), self._memory_bytes
        )
        self.broker.open(welcome, [Blob(bundle, os.path.getsize(bundle))], run_context.store)
        self._endpoint.brokers.update(dict.fromkeys(digests, self.broker))
        listener.serve(self._endpoint.app)
        self._announce()

    def conclude(self, state: State, message: str = "") -> None:
        """Tell the workers how the run has ended, and go on answering until they can all know."""
        if not self._endpoint.brokers:
            return
        self.broker.conclude(state, message)
        with suppress(KeyboardInterrupt):
            time.sleep(_LINGER_S)
            while not self.broker.all_told():
                time.sleep(POLL_S)
