"""The user's own modules that this process has loaded, wherever they were found."""

import os
import sys
from collections.abc import Iterable

from mapmill.job import importing
from mapmill.storage.snapshot import Snapshot
from mapmill.storage.sources import is_own


def own_file(module: object) -> str | None:
    """Its path, unless it is Python's, Mapmill's or an installed package's."""
    path = str(getattr(module, "__dict__", {}).get("__file__") or "")
    return os.path.abspath(path) if is_own(path) and os.path.isfile(path) else None


class LoadedModules:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._seen = dict(sys.modules)
        self._digests: dict[str, str] = {}

    def digests(self, used_files: Iterable[str]) -> dict[str, str]:
        """By path, of the versions that ran. Installed packages are not among them."""
        loaded, seen, snapshot = dict(sys.modules), self._seen, self._snapshot
        self._seen = loaded
        new = (own_file(module) for name, module in loaded.items() if seen.get(name) is not module)
        used = {snapshot.original(os.path.realpath(each)) for each in used_files}
        readable = (path for path in used if snapshot.has(path) or os.access(path, os.R_OK))
        for path in {*filter(None, new), *importing.read_paths, *readable} - self._digests.keys():
            if not snapshot.is_scratch(path) and (digest := snapshot.digest(path)):
                self._digests[path] = digest
        return dict(self._digests)
