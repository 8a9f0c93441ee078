"""The failing calls of this user's latest runs, kept for `mr debug`."""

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


def _newest_first() -> list[Path]:
    specs = cache_folder("failures").glob("*/spec.json")
    return [path.parent for path in sorted(specs, key=os.path.getmtime, reverse=True)]


def _folder_of(output: str) -> Path:
    place = normalize(output, os.path.realpath) if output else ""
    return cache_folder("failures") / hashlib.sha256(os.fsencode(place)).hexdigest()[:24]


def keep_failure(output: str, spec: RunSpec, store: Store, capsule: Blob) -> str | None:
    """Return the command that replays it. A run with no output of its own has the empty name."""
    with suppress(OSError, StorageError):
        remove(str(folder := _folder_of(output)))
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir()
        with (folder / "capsule").open("wb") as file:
            file.writelines(read_chunks(store, capsule, 0, capsule.size, MB))
        (folder / "spec.json").write_bytes(wire.encode(spec))
        for old in _newest_first()[_KEPT:]:
            remove(str(old))
        return shlex.join(
            ["mr", "debug", *["--"] * output.startswith("-"), *filter(None, [output])]
        )
    return None


def forget_failure(output: str) -> None:
    remove(str(_folder_of(output)))


def has_failure(output: str) -> bool:
    return os.path.isdir(_folder_of(output))


def find_failure(output: str | None) -> tuple[RunSpec, Path]:
    """With no output, the latest."""
    with suppress(OSError, ValueError, IndexError):
        folder = _folder_of(output) if output else _newest_first()[0]
        return wire.decode((folder / "spec.json").read_bytes(), RunSpec), folder / "capsule"
    raise UsageError(f"no failing record or key is kept{f' for {output}' if output else ''}")
