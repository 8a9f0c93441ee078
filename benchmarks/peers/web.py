"""Mapmill on a folder that this process serves over HTTP, on loopback and with ranges."""

import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        path = FILES[self.path]
        size = path.stat().st_size
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        end = min(last + 1, size)
        self.send_response(206)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.end_headers()
        with path.open("rb") as file:
            self.connection.sendfile(file, start, end - start)


if __name__ == "__main__":
    name, folder, output, *options = sys.argv[1:]
    FILES = {f"/{path.name}": path for path in sorted(Path(folder).glob("[!_.]*"))}
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    urls = [f"http://127.0.0.1:{server.server_port}{path}" for path in FILES]
    job = Path(__file__).parents[1] / "jobs" / f"{name}.py"
    command = [sys.executable, "-m", "mapmill", "run", str(job), *urls, "-o", output, *options]
    sys.exit(subprocess.call(command))
