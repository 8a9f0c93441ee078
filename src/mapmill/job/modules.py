"""The user's own modules that this process has loaded, wherever they were found."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from mapmill.storage.local import content_digest

_NOT_THE_USERS = (os.path.dirname(os.__file__) + "/", f"{Path(__file__).parents[1]}/")


def own_file(module: object) -> str | None:
    """Its path, unless it is Python's, Mapmill's or an installed package's."""
    path = str(getattr(module, "__dict__", {}).get("__file__") or "")
    own = not path.startswith(_NOT_THE_USERS) and "-packages/" not in path
    return os.path.abspath(path) if own and os.path.isfile(path) else None


class LoadedModules:
    def __init__(self, scratch: str) -> None:
        self._scratch = f"{scratch}/"
        self._seen = dict(sys.modules)
        self._digests: dict[str, str] = {}

    def digests(self, used_files: Iterable[str]) -> dict[str, str]:
        """By path. Installed packages are not among them."""
        loaded, seen = dict(sys.modules), self._seen
        self._seen = loaded
        for module in [module for name, module in loaded.items() if seen.get(name) is not module]:
            if (path := own_file(module)) and not path.startswith(self._scratch):
                self._digests[path] = content_digest(Path(path))
        for path in {os.path.realpath(each) for each in used_files} - self._digests.keys():
            if (
                os.path.isfile(path)
                and os.access(path, os.R_OK)
                and not path.startswith(self._scratch)
            ):
                self._digests[path] = content_digest(Path(path))
        return dict(self._digests)
