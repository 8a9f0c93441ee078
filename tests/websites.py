"""Servers of input URLs on loopback: an HTTP server with the faults of real ones, and Azurite."""

import base64
import hashlib
import re
import shutil
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from services import listens, require
from support import ROOT, Processes, free_port, wait_until

AZURITE = ROOT / "tests/azurite/node_modules/azurite/dist/src/blob/main.js"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        site = self.server
        site.requests.append((self.path, dict(self.headers)))
        content = site.files.get(self.path)
        if site.statuses:
            return self._answer(site.statuses.pop(0), {"Retry-After": "0"}, b"")
        if site.login and self.headers["Authorization"] != f"Basic {site.login}":
            return self._answer(401, {}, b"")
        if content is None:
            return self._answer(404, {}, b"")
        if isinstance(content, str):
            return self._answer(302, {"Location": content}, b"")
        headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"', **site.headers}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (asked and site.longest_range):
            return self._answer(200, headers, content)
        start = int(asked[1])
        if not (body := content[start : int(asked[2]) + 1][: site.longest_range]):
            return self._answer(416, {}, b"")
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        self._answer(206, headers, body)

    def _answer(self, status, headers, body):
        site, headers = self.server, {"Content-Length": len(body), **headers}
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.close_connection = headers["Content-Length"] is None
        if site.cuts and site.cuts.pop(0):
            body, self.close_connection = body[: len(body) // 2], True
        site.sent_bytes += len(body)
        self.wfile.write(body)


class Site(ThreadingHTTPServer):
    """Serves `files` by path and query. A `str` among them is a redirect."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.sent_bytes, self.login = {}, [], 0, None
        # Added to a file's headers. None removes one.
        self.headers = {}
        # 0 ignores ranges.
        self.longest_range = 1 << 40
        # For the next requests: the statuses to give, and whether to send half of the body.
        self.statuses, self.cuts = [], []
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def put(self, path, content):
        self.files[path] = content
        return self.url + path

    def ask_for(self, login):
        self.login = base64.b64encode(login.encode()).decode()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """The connection string of an account on it."""
    require(shutil.which("node") and AZURITE.exists(), "Azurite")
    port, key = free_port(), base64.b64encode(b"tester-secret").decode()
    with Processes(tmp_path_factory.mktemp("azurite")) as processes:
        processes.start(
            *("--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry"),
            *("--inMemoryPersistence", "--skipApiVersionCheck", "--silent"),
            program=[shutil.which("node"), AZURITE],
            env={"AZURITE_ACCOUNTS": f"tester:{key}"},
        )
        wait_until(lambda: listens(port))
        endpoint = f"http://127.0.0.1:{port}/tester"
        yield f"DefaultEndpointsProtocol=http;AccountName=tester;AccountKey={key};BlobEndpoint={endpoint}"


class Container:
    def __init__(self, connection):
        from azure.storage.blob import ContainerClient

        self.url = f"az://{(name := uuid.uuid4().hex)}"
        self._client = ContainerClient.from_connection_string(connection, name)
        self._client.create_container()

    def put(self, name, content, **more):
        self._client.upload_blob(name, content, overwrite=True, **more)
        return f"{self.url}/{name}"


@pytest.fixture
def container(azurite, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite)
    return Container(azurite)
