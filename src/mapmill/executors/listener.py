"""Serve an ASGI app on an address, in a thread of its own."""

import socket
import ssl
import threading
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp

from mapmill.executors.bodies import Connection
from mapmill.spec.errors import UsageError


@dataclass
class Listener:
    """Takes the address at once, so that a wrong one is refused before anything else begins."""

    host: str
    port: int
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise UsageError("--tls-key needs --tls-cert")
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
            self._socket = socket.create_server((self.host, self.port), family=family, backlog=2048)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {self.host}:{self.port}: {error.strerror}"
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.cert_file else 'http'}://{host}:{self._socket.getsockname()[1]}"

    def serve(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
            http=Connection,
            loop="asyncio",
            timeout_keep_alive=120,
            ssl_certfile=self.cert_file,
            ssl_keyfile=self.key_file,
        )
        serve = uvicorn.Server(config).run
        threading.Thread(target=serve, args=([self._socket],), daemon=True).start()
