"""Pins the version of the scripts that commands name by an absolute path, or find on PATH.

Such a script may depend on its location, so it is run there until it is edited. From then on, its
copy is run from a folder that has links to all the files around the original.
"""

import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import lru_cache

from mapmill.job import importing
from mapmill.job.adapters.command import Command, paths_in
from mapmill.job.context import current
from mapmill.job.model import Job
from mapmill.storage.snapshot import Snapshot, is_own_script, modules_of_script, stamp_of


@lru_cache(64)
def _pin(snapshot: Snapshot, script: str) -> list[str]:
    """The script and the modules beside it that it imports."""
    copy, folder = snapshot.pin(script), os.path.dirname(importing.resolved(script))
    for path in modules_of_script(copy, folder):
        snapshot.pin(path)
    return [script, *map(snapshot.original, modules_of_script(copy, snapshot.location(folder)))]


def _scripts(command: Command) -> dict[str, list[str]]:
    """The files of each script. A command with a label is ours, and reads the snapshot itself."""
    if not (snapshot := importing.snapshot) or command.label:
        return {}
    words = command.words
    named = filter(os.path.isabs, (shutil.which(words[0]) or "", *paths_in(words)))
    return {
        path: _pin(snapshot, path)
        for path in named
        if not snapshot.is_scratch(path) and (snapshot.has(path) or is_own_script(path))
    }


def pin_scripts(job: Job) -> None:
    """Pin the scripts of all steps now, so that later steps run them as the run found them."""
    for step in job.steps:
        for function in (step.mapper, step.combiner, step.reducer):
            if isinstance(function, Command):
                _scripts(function)


def _copy_of(files: Sequence[str]) -> str:
    """The path of a copy of the first file, among copies of the others."""
    context = current()
    made = tempfile.TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True)
    tree = Snapshot(context.cleanups.enter_context(made))
    files = [importing.resolved(files[0]), *files[1:]]
    for path in files:
        os.makedirs(os.path.dirname(tree.location(path)), exist_ok=True)
        shutil.copy(importing.pinned(path), tree.location(path))
    tree.link_neighbours()
    return tree.location(files[0])


class Scripts:
    """The scripts of one run of a command, and its words with copies in place of edited ones."""

    def __init__(self, command: Command) -> None:
        self.words, snapshot = list(command.words), importing.snapshot
        self._stamps: dict[str, tuple[int, ...]] = {}
        for script, files in _scripts(command).items():
            current().used_files.update(files)
            stamps = {path: stamp_of(path) for path in files}
            if snapshot and any(map(snapshot.is_outdated, files)):
                if script == shutil.which(command.words[0]):
                    self.words[0] = script
                copy = _copy_of(files)
                self.words = [word.replace(script, copy) for word in self.words]
            else:
                self._stamps |= stamps

    def edited(self) -> str | None:
        """A file that has changed since the command began, which may have read either version."""
        return next((path for path, was in self._stamps.items() if stamp_of(path) != was), None)
