"""Save the failing record or key of this user's latest failed runs, for `mr debug`."""

import hashlib
import os
import shlex
from contextlib import suppress
from pathlib import Path

from mapmill.spec import wire
from mapmill.spec.blob import Blob
from mapmill.spec.errors import StorageError, UsageError
from mapmill.spec.job import RunSpec
from mapmill.spec.units import MB
from mapmill.storage.base import Store, read_chunks
from mapmill.storage.local import cache_folder, remove
from mapmill.storage.routing import normalize

_KEPT = 5
_SNAPSHOT_NAME = "capsule"


def _newest_first() -> list[Path]:
    specs = cache_folder("failures").glob("*/spec.json")
    return [path.parent for path in sorted(specs, key=os.path.getmtime, reverse=True)]


def _folder_of(output: str) -> Path:
    place = normalize(output, os.path.realpath) if output else ""
    return cache_folder("failures") / hashlib.sha256(os.fsencode(place)).hexdigest()[:24]


def keep_failure(output: str, spec: RunSpec, store: Store, snapshot: Blob) -> str | None:
    """Return the command that replays it. `output` is empty for a run with no `-o`."""
    with suppress(OSError, StorageError):
        remove(str(folder := _folder_of(output)))
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir()
        with (folder / _SNAPSHOT_NAME).open("wb") as file:
            file.writelines(read_chunks(store, snapshot, 0, snapshot.size, MB))
        (folder / "spec.json").write_bytes(wire.encode(spec))
        for old in _newest_first()[_KEPT:]:
            remove(str(old))
        arguments = ["--", output] if output.startswith("-") else [output] if output else []
        return shlex.join(["mr", "debug", *arguments])
    return None


def forget_failure(output: str) -> None:
    remove(str(_folder_of(output)))


def has_failure(output: str) -> bool:
    return os.path.isdir(_folder_of(output))


def find_failure(output: str | None) -> tuple[RunSpec, Path]:
    """The run's spec and its failure snapshot's path. With no output, the latest failure's."""
    with suppress(OSError, ValueError, IndexError):
        folder = _folder_of(output) if output else _newest_first()[0]
        return wire.decode((folder / "spec.json").read_bytes(), RunSpec), folder / _SNAPSHOT_NAME
    raise UsageError(f"no failing record or key is kept{f' for {output}' if output else ''}")
