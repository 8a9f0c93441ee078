"""Publish a run's output on a local disk or, when it has no `-o`, to standard output."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mapmill.driver.commit.base import (
    Output,
    WorkFolder,
    check_target,
    gone_while_publishing,
    lock,
    rejected_beside,
    sync_all,
    work_folder_of,
)
from mapmill.driver.inputs import Identity
from mapmill.driver.journal import Journal
from mapmill.driver.options import Options
from mapmill.spec.blob import Blob
from mapmill.spec.errors import StorageError, UsageError
from mapmill.spec.journal import Publishing
from mapmill.spec.manifest import REJECTED_NAME
from mapmill.spec.units import MB
from mapmill.storage.local import exchange, os_errors, remove, sync


def concatenate(blobs: Iterable[Blob], sink: BinaryIO) -> None:
    for blob in blobs:
        with open(blob.location, "rb") as file:
            shutil.copyfileobj(file, sink, MB)
    sink.flush()


def _move(blob: Blob, path: str) -> None:
    if not os.path.exists(path):
        if not os.path.exists(blob.location):
            raise gone_while_publishing(blob.location)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.rename(blob.location, path)


def _make_subfolders(root: str, names: Iterable[str]) -> None:
    """On a disk that ignores case, one folder's parts would hide or join those of another."""
    by_inode: dict[int, str] = {}
    for name in dict.fromkeys(names):
        for folder in (Path(name), *Path(name).parents):
            os.makedirs(root / folder, exist_ok=True)
            other = by_inode.setdefault(os.stat(root / folder).st_ino, str(folder))
            if other != str(folder):
                raise StorageError(
                    f"cannot write both {other} and {folder}, which this disk takes for one "
                    "folder: make the names differ in more than case, or write to another disk"
                )


def _join(blobs: Sequence[Blob], path: str) -> None:
    _move(blobs[0], path)
    with open(path, "ab") as sink:
        sink.truncate(blobs[0].size)
        concatenate(blobs[1:], sink)
        os.fsync(sink.fileno())


def _inode_of(path: str) -> str:
    """The inode, which tells the new output from the old wherever a rename has left it."""
    return str(os.lstat(path).st_ino) if os.path.lexists(path) else ""


class LocalCommitter(WorkFolder):
    """Builds the output in the work folder, then moves it into place with one rename."""

    def __init__(self, options: Options, inputs: Mapping[Identity, str]) -> None:
        self._options, self._inputs = options, inputs
        self._given = options.output or ""
        self._target = os.path.realpath(self._given)
        super().__init__(work_folder_of(self._target))
        self._staged = f"{self.work_folder}/output"
        # Where the old output waits while the new one is moved in, if the two cannot be swapped.
        self._previous = f"{self.work_folder}/previous"

    def check(self) -> None:
        check_target(self._given, self._target, self._options.overwrite, self._inputs)
        if self._options.touches_rejected_file:
            listed = self.rejected_path()
            check_target(listed, listed, self._options.overwrite, self._inputs)

    def open(self) -> None:
        parent = os.path.dirname(self._target)
        try:
            os.makedirs(parent, exist_ok=True)
            self._lock = lock(self.work_folder, self._target)
        except OSError as error:
            raise UsageError(f"cannot write in {parent}: {error.strerror}") from None
        try:
            self._restore_previous()
            self.reset_scratch()
        except BaseException:
            self.close(keep=True, in_a_hurry=True)
            raise

    def _restore_previous(self) -> None:
        if os.path.lexists(self._previous) and not os.path.lexists(self._target):
            os.rename(self._previous, self._target)

    def has_output(self) -> bool:
        return os.path.exists(self._target)

    def rejected_path(self) -> str:
        return rejected_beside(self._target, self._options.single)

    def publish(self, output: Output, journal: Journal) -> None:
        begun = journal.last(Publishing)
        if not begun:
            later = [blob for pieces in output.later_pieces.values() for blob in pieces]
            sync_all([*output.parts, *later, *output.rejected])
        with os_errors("write", self._target):
            if not begun or not begun.mark:
                journal.commit(Publishing())
                self._build(output)
                journal.commit(begun := Publishing(_inode_of(self._staged)))
            if _inode_of(self._target) != begun.mark:
                if _inode_of(self._staged) != begun.mark:
                    raise gone_while_publishing(self._staged)
                self.check()
                self._swap_in()
            if os.path.exists(listed := rejected_beside(self._staged, single=True)):
                os.replace(listed, self.rejected_path())
            elif self._options.single and self._options.overwrite and not output.rejected:
                Path(self.rejected_path()).unlink(missing_ok=True)
            sync(os.path.dirname(self._target))

    def _build(self, output: Output) -> None:
        manifest, parts, staged = output.manifest, output.parts, self._staged
        if output.rejected:
            _join(output.rejected, rejected_beside(staged, self._options.single))
        if self._options.single:
            _join(parts, staged)
            return
        os.makedirs(staged, exist_ok=True)
        _make_subfolders(staged, (os.path.dirname(part.name) for part in manifest.parts))
        for part, blob in zip(manifest.parts, parts, strict=True):
            if later := output.later_pieces.get(blob):
                _join([blob, *later], f"{staged}/{part.name}")
            else:
                _move(blob, f"{staged}/{part.name}")
        for name, data in manifest.files().items():
            Path(staged, name).parent.mkdir(exist_ok=True)
            Path(staged, name).write_bytes(data)
            sync(f"{staged}/{name}")
        for folder, _, _ in os.walk(staged):
            sync(folder)

    def _swap_in(self) -> None:
        staged, target = self._staged, self._target
        if not os.path.lexists(target):
            os.rename(staged, target)
            return
        if os.path.isdir(staged) == os.path.isdir(target):
            # Whoever narrowed the old output's permissions means the same for the new one.
            os.chmod(staged, stat.S_IMODE(os.stat(target).st_mode) | stat.S_IWUSR)
        if os.path.isfile(staged) and os.path.isfile(target):
            os.replace(staged, target)
        elif not exchange(staged, target):
            os.rename(target, self._previous)
            os.rename(staged, target)

    def close(self, keep: bool, in_a_hurry: bool) -> None:
        with suppress(OSError):
            self._restore_previous()
            remove(self.scratch)
            if not keep:
                self.clear()
            os.rmdir(self.work_folder)
        os.close(self._lock)


class StdoutCommitter(WorkFolder):
    """Works in a temporary folder, and prints the parts in order."""

    def __init__(self) -> None:
        self._rejected_path = ""

    def check(self) -> None:
        pass

    def open(self) -> None:
        with os_errors("write in", tempfile.gettempdir()):
            super().__init__(tempfile.mkdtemp(prefix="mapmill-"))
        self.reset_scratch()

    def append_journal(self, data: bytes, sync: bool) -> None:
        """No journal is kept, since this run cannot be resumed."""

    def has_output(self) -> bool:
        return False

    def rejected_path(self) -> str:
        return self._rejected_path

    def publish(self, output: Output, journal: Journal) -> None:
        try:
            # Not sys.stdout, whose writes may be partial under PYTHONUNBUFFERED.
            with open(sys.stdout.fileno(), "wb", closefd=False) as sink:
                concatenate(output.parts, sink)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise StorageError(f"cannot write to standard output: {error.strerror}") from error
        if output.rejected:
            descriptor, self._rejected_path = tempfile.mkstemp(REJECTED_NAME, "mapmill-")
            with os_errors("write", self._rejected_path), open(descriptor, "wb") as sink:
                concatenate(output.rejected, sink)

    def close(self, keep: bool, in_a_hurry: bool) -> None:
        remove(self.work_folder)
