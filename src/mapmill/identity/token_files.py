"""Small files that only their user may read: tokens, and where the local server is."""

import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_config_path

from mapmill.spec.errors import StorageError
from mapmill.storage.local import os_errors


def config_folder() -> Path:
    return user_config_path("mapmill")


def write_private(path: Path, text: str) -> None:
    with os_errors("write", str(path)):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent)
        with open(descriptor, "w") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)


def secret_in(path: Path) -> str:
    """Return the secret in a file, first generating one if the file is missing or empty."""
    with os_errors("read", str(path)):
        if not path.exists() or not path.read_text().strip():
            write_private(path, secrets.token_urlsafe() + "\n")
        return path.read_text().strip()


def announce_local_server(url: str, token_file: Path | None) -> None:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    # A server in a container may have no home, and then no local client either.
    with suppress(StorageError):
        write_private(
            config_folder() / "local-server.json", json.dumps([url, str(token_file or "")])
        )


def local_server() -> tuple[str, str] | None:
    """The URL and token of the server that this user last started. The token may be empty."""
    with suppress(OSError, ValueError):
        url, token_file = json.loads((config_folder() / "local-server.json").read_text())
        return url, Path(token_file).read_text().strip() if token_file else ""
    return None
