"""List the files that a run's input arguments name, in the order in which they are read."""

import glob
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import StorageError, UsageError
from mapmill.spec.job import InputFile
from mapmill.spec.manifest import HIDDEN, MANIFEST_NAME
from mapmill.spec.units import MB
from mapmill.storage.anywhere import Anywhere
from mapmill.storage.local import naming, version_of

Identity = tuple[int, int]
Found = tuple[str, os.stat_result]


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def _walk(folder: str, above: frozenset[Identity]) -> Iterator[Found]:
    """Follows links, except one that leads back to a folder that it lies in."""
    with os.scandir(folder) as entries:
        found = [
            (entry.path, entry.stat()) for entry in entries if not entry.name.startswith(HIDDEN)
        ]
    for path, status in found:
        if stat.S_ISREG(status.st_mode):
            yield path, status
        elif stat.S_ISDIR(status.st_mode) and identity(status) not in above:
            yield from _walk(path, above | {identity(status)})


def _expand(path: str) -> Iterator[Found]:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        yield from _walk(path, frozenset([identity(status)]))
    else:
        yield path, status


def _matches(pattern: str) -> Iterator[str]:
    """A wildcard skips names that begin with `_`, as it does those that begin with a dot."""
    literal = [name for name in pattern.split("/") if name.startswith("_")]
    for path in glob.iglob(pattern, recursive=True):
        if sum(name.startswith("_") for name in path.split("/")) <= len(literal):
            yield path


def _files_of(argument: str) -> list[Found]:
    try:
        if os.path.lexists(argument):
            found = dict(_expand(argument))
            # An earlier run's output may rightly have no parts.
            if not found and not os.path.exists(os.path.join(argument, MANIFEST_NAME)):
                raise UsageError(
                    f"input {argument} holds no files (names starting _ or . are skipped)"
                )
        elif not (
            found := {name: status for path in _matches(argument) for name, status in _expand(path)}
        ):
            problem = "matches no files" if glob.escape(argument) != argument else "does not exist"
            if argument.startswith(("job:", "file:")):
                problem += (
                    ": what is on a server is named by 12 hexadecimal digits, and needs --on server"
                )
            raise UsageError(f"input {argument} {problem}")
    except OSError as error:
        raise UsageError(f"cannot read input {error.filename}: {error.strerror}") from None
    return sorted(found.items())


def _stamp(status: os.stat_result) -> str:
    """The change time, which no program can set. A coarse one may hide the next change."""
    too_fresh = status.st_ctime_ns % 10**9 == 0 and time.time() - status.st_ctime < 2
    return "" if too_fresh else str(status.st_ctime_ns)


def _spool(name: str, stream: BinaryIO, path: str) -> InputFile:
    """A pipe can be read only once, and a task may need several attempts."""
    with naming(f"copy {name} to", path), open(path, "wb") as file:
        shutil.copyfileobj(stream, file, MB)
    return InputFile(name, Blob(path, os.path.getsize(path)))


class Listing:
    def __init__(self, arguments: Sequence[str | InputFile], store: Anywhere) -> None:
        if arguments.count("-") > 1:
            raise UsageError("standard input (-) can be named only once")
        # A str is a pipe that has yet to be read.
        self._entries: list[InputFile | str] = []
        self.identities: dict[Identity, str] = {}
        self.objects: set[str] = set()
        # How many files each argument names.
        self.counts: list[int] = []
        here = os.getcwd()
        for argument in arguments:
            before = len(self._entries)
            if isinstance(argument, InputFile):
                self._entries.append(argument)
                self.protect(argument.blob.location)
            elif is_s3(argument):
                self._add_objects(argument, store)
            elif argument == "-":
                self._entries.append(argument)
                self.identities[identity(os.fstat(sys.stdin.fileno()))] = "standard input"
            else:
                self._add(argument, here)
            self.counts.append(len(self._entries) - before)

    @property
    def has_pipes(self) -> bool:
        return any(isinstance(entry, str) for entry in self._entries)

    def _add_objects(self, argument: str, store: Anywhere) -> None:
        s3 = store.s3
        from mapmill.runner.s3_inputs import objects_of

        try:
            blobs = objects_of(s3, argument)
        except StorageError as error:
            raise UsageError(str(error)) from None
        self._entries += [InputFile(blob.location, blob) for blob in blobs]
        self.objects.update(blob.location for blob in blobs)

    def _add(self, argument: str, here: str) -> None:
        for name, status in _files_of(argument):
            self.identities[identity(status)] = name
            # /dev/stdin and the like mean something else in a worker.
            if stat.S_ISREG(status.st_mode) and not name.startswith(
                ("/dev/std", "/dev/fd/", "/proc/")
            ):
                blob = Blob(os.path.join(here, name), status.st_size, version_of(status))
                self._entries.append(InputFile(name, blob, stamp=_stamp(status)))
            else:
                self._entries.append(name)

    def protect(self, path: str) -> None:
        """Count a file among those that the output must not replace."""
        if is_s3(path):
            self.objects.add(path)
            return
        with naming("read", path):
            self.identities[identity(os.stat(path))] = path

    def files(self, scratch: str) -> list[InputFile]:
        files = []
        for at, entry in enumerate(self._entries):
            copy = f"{scratch}/input-{at}"
            if isinstance(entry, InputFile):
                files.append(entry)
            elif entry == "-":
                files.append(_spool(entry, sys.stdin.buffer, copy))
            else:
                with naming("read", entry), open(entry, "rb") as stream:
                    files.append(_spool(entry, stream, copy))
        return files
