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
from mapmill.executors.desk import Desk
from mapmill.executors.endpoint import Endpoint, token_digest
from mapmill.executors.listener import Listener
from mapmill.executors.pull import POLL_S, PullExecutor
from mapmill.runner.loop import Engagement
from mapmill.spec.blob import Blob
from mapmill.spec.journal import Admitted, Began
from mapmill.spec.pull import Parcel, State, Welcome

# Workers that started first try every second, and must still get an answer from a quick run.
_LINGER_S = 3


@dataclass(frozen=True)
class Token:
    text: str
    # It was made for this run, so after a restart its workers have no way to learn another.
    is_new: bool


class Coordinator(PullExecutor):
    def __init__(
        self,
        listener: Listener,
        token: Token,
        workers: int | None,
        memory_bytes: int | None,
        announce: Callable[[], None],
    ) -> None:
        self._endpoint = Endpoint()
        super().__init__(Desk(self._endpoint.tickets), workers)
        self._listener, self._token = listener, token
        self._memory_bytes, self._announce = memory_bytes, announce
        self.page: Callable[[], str] = str
        # Whoever knows it may look, and do nothing else.
        self.page_path = f"/watch/{secrets.token_urlsafe(16)}"
        self._endpoint.app.add_route(self.page_path, self._show)

    def _show(self, request: Request) -> Response:
        return HTMLResponse(self.page(), headers={"Cache-Control": "no-store"})

    def prepare(self, engagement: Engagement) -> None:
        super().prepare(engagement)
        listener, journal, digests = (
            self._listener,
            engagement.journal,
            {token_digest(self._token.text)},
        )
        if self._token.is_new:
            journal.commit(Admitted(*digests))
            digests |= {entry.token_digest for entry in journal.all(Admitted)}
        bundle = f"{engagement.scratch}/job.zip"
        spec = write_bundle(engagement, bundle, listener.key_file or listener.cert_file)
        welcome = Welcome(
            journal.all(Began)[-1].run, spec, (Parcel(".", True),), self._memory_bytes
        )
        self.desk.open(welcome, [Blob(bundle, os.path.getsize(bundle))], engagement.store)
        self._endpoint.desks.update(dict.fromkeys(digests, self.desk))
        listener.serve(self._endpoint.app)
        self._announce()

    def conclude(self, state: State, message: str = "") -> None:
        """Tell the workers how the run has ended, and go on answering until they can all know."""
        if not self._endpoint.desks:
            return
        self.desk.conclude(state, message)
        with suppress(KeyboardInterrupt):
            time.sleep(_LINGER_S)
            while not self.desk.all_told():
                time.sleep(POLL_S)
