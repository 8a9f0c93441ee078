"""The one version of the job's code and side files that a run uses, copied as it starts.

Digests are taken from the copies, so the journal and the cache describe what ran.
"""

import os
from collections.abc import Container, Mapping
from pathlib import Path

from mapmill.runner.sources import members_of
from mapmill.spec.job import JobCode
from mapmill.storage.snapshot import Snapshot, stamp_of
from mapmill.storage.sources import CODE_SUFFIXES, is_own_script, modules_of_script

_NAMED_CHANGES = 3


class RunSnapshot:
    def __init__(self, scratch: str, code: JobCode, sources: Mapping[str, Path]) -> None:
        # Workers add what only running the job can find.
        self.code, self._side = Snapshot(scratch), Snapshot(scratch, "files")
        self._originals = sources
        # Of the side files that are scripts.
        self._imports: dict[str, list[str]] = {}
        # Data among the code is opened through `__file__`, where it lies.
        self._data = {
            path: stamp_of(path)
            for path in sources.values()
            if not (path.suffix in CODE_SUFFIXES or path.name == "pyproject.toml")
            and path != Path(code.path)
        }
        self.sources = {
            name: path if path in self._data else Path(self.code.pin(path))
            for name, path in sources.items()
        }
        if code.script:
            self.code.pin(code.script)

    def side_files(self, files: Mapping[str, str], inputs: Container[str]) -> dict[str, str]:
        """Copy them, and return the copies by name."""
        copies = {name: self._side.pin_tree(path) for name, path in files.items()}
        scripts = filter(is_own_script, files.values())
        folders = {path: os.path.dirname(os.path.realpath(path)) for path in scripts}
        for script, folder in folders.items():
            self._imports[script] = sorted(modules_of_script(self._side.pin(script), folder))
            for path in self._imports[script]:
                self._side.pin(path)
        if folders:
            self._side.link_neighbours(inputs)
        return copies

    def source_digests(self) -> dict[str, str]:
        """Data counts by its times, so what a run has read during an edit is never taken up."""
        return {
            name: str(self._data[path]) if path in self._data else self.code.digest(path)
            for name, path in self._originals.items()
        }

    def side_digests(self, given: str) -> list[tuple[str, str | bool]]:
        members = [
            (name, copy.is_dir() or self._side.digest(Path(given, name)))
            for name, copy in members_of(Path(self._side.location(given)))
        ]
        modules = self._imports.get(given, ())
        return [*members, *((os.path.basename(path), self._side.digest(path)) for path in modules)]

    def notes(self) -> list[str]:
        changed = [str(path) for path, stamp in self._data.items() if stamp_of(path) != stamp]
        return [
            f"{path} changed during the run: if the job reads it, pass it with --file"
            for path in changed[:_NAMED_CHANGES]
        ]
