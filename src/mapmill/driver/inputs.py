"""List the local files and objects that a run's inputs name, in the order they are read."""

import errno
import glob
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path

from msgspec.structs import replace

from mapmill.driver.object_inputs import (
    Objects,
    downloaded,
    list_objects,
    needs_copy,
    path_or_url,
    side_by_side,
)
from mapmill.driver.pipes import PipeCopy
from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import UsageError
from mapmill.spec.hive import filled, partition_names, partition_of
from mapmill.spec.job import InputArgument, InputFile, UnwrittenInput, with_name
from mapmill.spec.listing import (
    Pattern,
    is_hidden,
    mixed_folder_problem,
    refuse_tables,
    split_glob,
    table_markers_above,
    wildcard_matches,
)
from mapmill.spec.manifest import MANIFEST_NAME, refuse_mixed_outputs
from mapmill.storage.attempt_files import AttemptFile
from mapmill.storage.local import LocalStore, os_errors, version_of
from mapmill.storage.routing import RoutingStore

# A file's device and inode, as one number, which takes a third of a tuple's memory.
Identity = int
_PER_PROCESS = ("/dev/std", "/dev/fd/", "/proc/")


def identity(status: os.stat_result) -> Identity:
    return status.st_dev << 128 | status.st_ino


def _is_link_cycle(link: str) -> bool:
    """Whether a link points at a folder that it lies in, or round to itself."""
    try:
        target = os.path.realpath(link, strict=True)
    except OSError as error:
        return error.errno == errno.ELOOP
    return Path(os.path.realpath(os.path.dirname(link))).is_relative_to(target)


class _Search:
    """Finds the files of one local input, each once, under its own name rather than a link's."""

    def __init__(self) -> None:
        self._here = os.getcwd()
        # A str is a pipe.
        self.files: dict[str, InputFile | str] = {}
        self.identities: dict[Identity, str] = {}
        # The files that a wildcard matched, rather than a folder that they are in.
        self.matched: set[str] = set()
        # Paths that may show a folder to be a table.
        self.markers: set[str] = set()
        self._links: deque[tuple[str, Pattern, bool]] = deque()
        self._visited: set[tuple[Identity, Pattern]] = set()

    def find(self, path: str, pattern: Pattern) -> None:
        self._visit(path, pattern, matched=False, linked=False)
        while self._links:
            self._visit(*self._links.popleft(), linked=True)

    def _visit(self, path: str, pattern: Pattern, matched: bool, linked: bool) -> None:
        if pattern and not os.path.isdir(path or "."):
            return
        status = os.stat(path or ".")
        if not stat.S_ISDIR(status.st_mode):
            self._add(path, status, matched, linked)
        elif (visit := (identity(status), pattern)) not in self._visited:
            self._visited.add(visit)
            self._search_folder(path, pattern, linked)

    def _search_folder(self, folder: str, pattern: Pattern, linked: bool) -> None:
        wanted, rest = (pattern[0], pattern[1:]) if pattern else ("*", ())
        if not glob.has_magic(wanted):
            if os.path.lexists(path := os.path.join(folder, wanted)):
                self._follow(path, rest, True, linked)
            return
        if wanted == "**":
            self._visit(folder, rest or ("*",), False, linked)
        for name in self._names_in(folder):
            if wildcard_matches(wanted, name) and (wanted != "**" or name.endswith("/")):
                path = os.path.join(folder, name.rstrip("/"))
                self._follow(path, pattern if wanted == "**" else rest, bool(pattern), linked)

    def _follow(self, path: str, pattern: Pattern, matched: bool, linked: bool) -> None:
        if not os.path.islink(path):
            self._visit(path, pattern, matched, linked)
        elif not _is_link_cycle(path):
            self._links.append((path, pattern, matched))

    def _names_in(self, folder: str) -> list[str]:
        """Sorted, and a folder's with a slash at its end. Notes those that mark a table."""
        with os.scandir(folder or ".") as entries:
            names = sorted(entry.name + "/" * _is_folder(entry) for entry in entries)
        self.markers.update(os.path.join(folder, name) for name in names if is_hidden(name))
        logs = [os.path.join(folder, "metadata/")] if "metadata/" in names else []
        for log in filter(os.path.isdir, [*logs, *table_markers_above(folder)]):
            with suppress(PermissionError):
                self.markers.update(log + name for name in ["", *os.listdir(log)])
        return names

    def _add(self, name: str, status: os.stat_result, matched: bool, linked: bool) -> None:
        # Some network file systems give many files one inode, so that alone proves no link.
        if identity(status) in self.identities and (linked or status.st_nlink > 1):
            name = self.identities[identity(status)]
        # /dev/stdin and the like mean something else in a worker.
        elif stat.S_ISREG(status.st_mode) and not name.startswith(_PER_PROCESS):
            blob = Blob(os.path.join(self._here, name), status.st_size, version_of(status))
            self.files[name] = InputFile(name, blob, stamp=_stamp(status))
        elif matched or not self._visited:
            self.files[name] = name
        self.identities[identity(status)] = name
        if matched:
            self.matched.add(name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _search(argument: str) -> _Search:
    search, exists = _Search(), os.path.lexists(argument)
    try:
        if exists:
            search.find(argument, ())
        elif glob.has_magic(argument):
            search.find(*split_glob(argument))
    except OSError as error:
        raise UsageError(f"cannot read input {error.filename}: {error.strerror}") from None
    # An earlier run's output may have no parts.
    if search.files or os.path.exists(os.path.join(argument, MANIFEST_NAME)):
        return search
    if exists:
        raise UsageError(f"input {argument} holds no files (names starting _ or . are skipped)")
    problem = "matches no files" if glob.has_magic(argument) else "does not exist"
    if argument.startswith(("job:", "file:")):
        problem += ": what is on a server is named by 12 hexadecimal digits, and needs --on server"
    raise UsageError(f"input {argument} {problem}")


def _contents_of(path: str) -> bytes:
    return Path(path).read_bytes()


def _stamp(status: os.stat_result) -> str:
    """The ctime, which no program can set. Empty if too coarse and recent to show a change."""
    too_fresh = status.st_ctime_ns % 10**9 == 0 and time.time() - status.st_ctime < 2
    return "" if too_fresh else str(status.st_ctime_ns)


def _with_partitions(entries: list[InputFile | str], argument: str) -> list[InputFile | str]:
    """Only the folders below the input count, or below the part of a glob that has no wildcard."""
    names = [entry.name for entry in entries if isinstance(entry, InputFile)]
    if not any("=" in name for name in names) or names == [argument]:
        return entries
    root = argument.rstrip("/") + "/"
    if not all(name.startswith(root) for name in names):
        root = split_glob(argument)[0]
    folders = {_folder_of(name) for name in names}
    found = {folder: partition_of(folder.removeprefix(root)) for folder in sorted(folders)}
    columns = partition_names(found.values())
    partitions = {folder: filled(partition, columns) for folder, partition in found.items()}
    return [
        replace(entry, partition=partitions[_folder_of(entry.name)])
        if isinstance(entry, InputFile)
        else entry
        for entry in entries
    ]


def _folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _written(data: UnwrittenInput, path: str) -> InputFile:
    """Its stamp is a hash of its content, by which a later run knows the same data."""
    assert data.write
    file = AttemptFile(path, LocalStore().create(path), checksummed=True)
    try:
        data.write(file)
        stamp = str(file.commit().checksum)
    finally:
        file.discard()
    return InputFile(data.name, Blob(path, file.size), data.format, stamp)


class InputListing:
    """The files that a run's input arguments name, by path or by URL."""

    def __init__(self, given: Sequence[InputArgument], store: RoutingStore) -> None:
        self._names = [with_name(each).name for each in given]
        arguments = [with_name(each).argument for each in given]
        arguments = [path_or_url(each) if isinstance(each, str) else each for each in arguments]
        if arguments.count("-") > 1:
            raise UsageError("standard input (-) can be named only once")
        # A str is a pipe that has yet to be read.
        self._entries: list[InputFile | str] = []
        self._pipes: dict[str, PipeCopy] = {}
        # The URLs that are copied only if a limit reaches them, by the paths of their copies.
        self._deferred: dict[str, InputFile] = {}
        self.identities: dict[Identity, str] = {}
        self.objects: set[str] = set()
        # How many files each argument names.
        self.counts: list[int] = []
        self._store, objects = store, list_objects(store, arguments)
        for argument in arguments:
            before = len(self._entries)
            if isinstance(argument, InputFile):
                self._entries.append(argument)
                if not isinstance(argument, UnwrittenInput):
                    self.protect(argument.blob.location)
            elif argument in objects:
                self._add_objects(objects[argument])
            elif argument == "-":
                self._entries.append(argument)
                self.identities[identity(os.fstat(sys.stdin.fileno()))] = "standard input"
            else:
                self._add_files(argument)
            self.counts.append(len(self._entries) - before)

    @property
    def has_pipes(self) -> bool:
        return any(isinstance(entry, str) for entry in self._entries)

    def _add_objects(self, found: Objects) -> None:
        self._add([*found.files], found.argument, found.unmatched)
        self.objects.update(file.blob.location for file in found.files)

    def _add_files(self, argument: str) -> None:
        search = _search(argument)
        refuse_tables(argument, search.files, search.markers)
        with os_errors("read", argument):
            refuse_mixed_outputs(argument, search.files, search.markers, _contents_of)
        names = sorted(search.files)
        unmatched = [name for name in names if name not in search.matched]
        self._add([search.files[name] for name in names], argument, unmatched)
        self.identities |= search.identities

    def _add(self, entries: list[InputFile | str], argument: str, unmatched: list[str]) -> None:
        """`unmatched` are the files that were found in folders, and not by a wildcard."""
        problem = mixed_folder_problem(argument, unmatched)
        if problem and isinstance(entries[0], InputFile):
            entries[0] = replace(entries[0], mixed_folder=problem)
        self._entries += _with_partitions(entries, argument)

    def protect(self, path: str) -> None:
        """Count a file among those that the output must not replace."""
        if is_s3(path):
            self.objects.add(path)
            return
        with os_errors("read", path):
            self.identities[identity(os.stat(path))] = path

    def read_more(self, file: InputFile) -> InputFile:
        if (path := file.blob.location) in self._pipes:
            return self._pipes[path].longer(file)
        if needs_copy(self._deferred[path]):
            self._deferred[path] = downloaded(self._store, self._deferred[path], path)
        return self._deferred[path]

    def close(self) -> None:
        for pipe in self._pipes.values():
            pipe.close()

    def files(self, scratch: str, limit: int | None = None, defers: bool = True) -> list[InputFile]:
        """Copies pipes, and URLs that cannot be read by range, to `scratch`.

        With a limit it leaves to `read_more` all but the start of a pipe and, if it `defers`,
        the URLs after an input's first file.
        """
        files = []
        names = chain.from_iterable(map(repeat, self._names, self.counts))
        for at, (name, entry) in enumerate(zip(names, self._entries, strict=True)):
            if isinstance(entry, UnwrittenInput):
                file = _written(entry, f"{scratch}/input-{at}")
            elif isinstance(entry, InputFile):
                file = entry
            else:
                path = f"{scratch}/input-{at}"
                self._pipes[path] = PipeCopy(entry, name, path, limit)
                file = self._pipes[path].first
            files.append(file if file.input_name == name else replace(file, input_name=name))
        return self._with_copies(files, scratch, defers and limit is not None)

    def _with_copies(self, files: list[InputFile], scratch: str, defers: bool) -> list[InputFile]:
        paths = {at: f"{scratch}/input-{at}" for at, file in enumerate(files) if needs_copy(file)}
        for at in list(paths) if defers else ():
            if at and files[at - 1].input_name == files[at].input_name:
                self._deferred[path := paths.pop(at)] = files[at]
                with os_errors("write", path):
                    Path(path).write_bytes(b"")
                files[at] = replace(files[at], blob=Blob(path, 0), partial=True)
        copies = side_by_side(lambda at: downloaded(self._store, files[at], paths[at]), list(paths))
        for at, copy in zip(paths, copies, strict=True):
            files[at] = copy
        return files
