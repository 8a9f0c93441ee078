"""Find a user's own source files, and copy them so that a run sees one version of each.

Invariant: the first copy of a file is the only one, and it appears whole. Every process of a run
may ask for one, and all get the same. A copy is stored at its original's absolute path below the
snapshot's folder, so relative paths between files still work.
"""

import ast
import ctypes
import fcntl
import hashlib
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from mapmill.spec.errors import StorageError
from mapmill.spec.manifest import MANIFEST_NAME
from mapmill.storage.local import HASHED_BYTES, content_digest, os_errors

_NOT_THE_USERS = (os.path.dirname(os.__file__) + "/", f"{Path(__file__).parents[1]}/")
_INSTALLED = ("/site-packages/", "/dist-packages/", "/mapmill/packages/")
_SCRIPT_SUFFIXES = (".py", ".sh", ".awk", ".sed", ".jq", ".pl", ".rb", ".js", ".R", ".lua", ".php")
CODE_SUFFIXES = (".py", ".so")
# They grow while the job runs, and are no part of it.
_LOG_SUFFIXES = (".log", ".out", ".err")
_FICLONE = 0x40049409
_COPY_TRIES = 3
# Beside an open SQLite database. Its latest commits are only in the first.
_SQLITE_LOGS = ("-wal", "-shm")


def is_own(path: str) -> bool:
    """Whether a file is the user's, and not Python's, Mapmill's or an installed package's."""
    return not any(each in path for each in _INSTALLED) and not path.startswith(_NOT_THE_USERS)


def is_own_script(path: str) -> bool:
    if not (is_own(path) and os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with os_errors("read", path), open(path, "rb") as file:
        return path.endswith(_SCRIPT_SUFFIXES) or file.read(2) == b"#!"


def everything_under(
    path: Path, wanted: Callable[[Path], bool] = bool, above: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """The path and all in it. Follows links, except one back to a folder that it lies in."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:
        yield path
        with os_errors("read", str(path)):
            inner = sorted(filter(wanted, path.iterdir()))
        for each in inner:
            yield from everything_under(each, wanted, above | {real})


def _may_be_code(path: Path) -> bool:
    """Not hidden, a cache, a log, a virtual environment or a run's output."""
    if path.name.startswith((".", "__pycache__")) or path.suffix in _LOG_SUFFIXES:
        return False
    return not any(os.path.exists(path / name) for name in ("pyvenv.cfg", MANIFEST_NAME))


def files_under(folder: Path) -> Iterator[Path]:
    return filter(Path.is_file, everything_under(folder, _may_be_code))


def nodes_of(path: Path) -> Iterator[ast.AST]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError, OSError, RecursionError):
        return iter(())  # Loading the job will say what is wrong.


def names_in(path: Path) -> Iterator[tuple[str, bool]]:
    """Top-level names that a module may import, each with whether it surely does."""
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], True) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0], True
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # As in importlib.import_module("helper").
            yield node.value.partition(".")[0], False


def module_files(root: Path, name: str, surely: bool) -> Iterator[Path]:
    if not name.isidentifier() or len(name) > 100:
        return
    yield from filter(Path.is_file, (root / f"{name}{end}" for end in (".py", *EXTENSION_SUFFIXES)))
    if (root / name / "__init__.py").is_file():
        yield from files_under(root / name)
    elif surely and name not in sys.stdlib_module_names and (root / name).is_dir():
        yield from (path for path in files_under(root / name) if path.suffix in CODE_SUFFIXES)


def imported(names: Iterable[tuple[str, bool]], root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    pending, seen = list(names), set()
    while pending:
        if (wanted := pending.pop()) in seen:
            continue
        seen.add(wanted)
        for path in module_files(root, *wanted):
            if (name := str(path.relative_to(root))) not in found:
                found[name] = path
                pending += names_in(path) if path.suffix == ".py" else ()
    return found


def modules_of_script(script: str, folder: str) -> list[str]:
    """The paths of the modules in that folder that a Python script imports, and so on."""
    found = imported(names_in(Path(script)), Path(folder)) if script.endswith(".py") else {}
    return [str(path) for path in found.values() if path.suffix in CODE_SUFFIXES]


def stamp_of(path: str | Path) -> tuple[int, ...]:
    """A value that differs after any write, even one that restores the content and mtime."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _clone(source: str, target: str) -> bool:
    """Share the blocks, where the file system can: that takes no time and no space."""
    if sys.platform == "darwin":
        return bool(ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(target), 0) == 0)
    with suppress(OSError), open(source, "rb") as old, open(target, "wb") as new:
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return True
    return False


def _is_open_database(path: str) -> bool:
    return all(os.path.isfile(path + end) for end in _SQLITE_LOGS)


def _is_database_log(path: str) -> bool:
    return path.endswith(_SQLITE_LOGS) and _is_open_database(path.rpartition("-")[0])


def _copy_database(source: str, target: str) -> None:
    """Copy an open SQLite database as one file that holds every commit."""
    import sqlite3

    Path(target).unlink(missing_ok=True)
    try:
        with (
            closing(sqlite3.connect(f"{Path(source).as_uri()}?mode=ro", uri=True)) as old,
            closing(sqlite3.connect(target)) as new,
        ):
            old.backup(new)
    except sqlite3.Error as error:
        raise StorageError(f"cannot copy the open database {source}: {error}") from error


def _copy_whole(source: str, target: str) -> None:
    if _is_open_database(source):
        return _copy_database(source, target)
    for _ in range(_COPY_TRIES):
        Path(target).unlink(missing_ok=True)
        status, before = os.stat(source), stamp_of(source)
        if not _clone(source, target):
            shutil.copyfile(source, target)
        if stamp_of(source) == before:
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(target, status.st_mode & 0o777 | 0o400)
            return
    raise StorageError(f"cannot copy {source}: it keeps changing; try again when it is complete")


class Snapshot:
    """A folder of copies of a user's files, shared by a run's processes. To pin is to copy in."""

    def __init__(self, scratch: str, name: str = "code") -> None:
        """Files under `scratch` belong to the run, and are not copied."""
        self.scratch = scratch
        self._not_copied = (f"{scratch}/", f"{os.path.realpath(scratch)}/")
        self._folder = f"{self._not_copied[1]}snapshot-{name}"
        self._root = f"{self._folder}/root"

    def location(self, path: str | Path) -> str:
        """Where its copy is, or would be."""
        return self._root + os.path.abspath(path)

    def original(self, location: str) -> str:
        return location.removeprefix(self._root)

    def has(self, path: str | Path) -> bool:
        return os.path.isfile(self.location(path))

    def is_scratch(self, path: str | Path) -> bool:
        return f"{path}/".startswith(self._not_copied)

    @contextmanager
    def _writing(self, path: str | Path) -> Iterator[None]:
        with os_errors(f"copy {path} to", self.scratch):
            os.makedirs(self._root, exist_ok=True)
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may hold the descriptor too.
                os.close(descriptor)

    def _add(self, path: str | Path) -> None:
        location, real = self.location(path), os.path.realpath(path)
        if os.path.lexists(location):
            return
        os.makedirs(os.path.dirname(location), exist_ok=True)
        if location != self.location(real):
            self._add(real)
            os.symlink(self.location(real), location)
        else:
            _copy_whole(real, draft := f"{self._folder}/draft")
            os.rename(draft, location)

    def pin(self, path: str | Path) -> str:
        """Copy a file once, and return the copy's path, or `path` if there is no such file."""
        if not self.has(path):
            if self.is_scratch(path) or not os.path.isfile(path):
                return str(path)
            with self._writing(path):
                self._add(path)
        return self.location(path)

    def _tree_marker(self, path: str) -> Path:
        """A file that exists once the whole folder has been copied."""
        return Path(self._folder, hashlib.sha256(os.fsencode(self.location(path))).hexdigest())

    def pin_tree(self, path: str) -> str:
        """As `pin`, for a file or a folder."""
        complete = self._tree_marker(path)
        if complete.exists():
            return self.location(path)
        if self.is_scratch(path) or not os.path.isdir(path):
            return self.pin(path)
        with self._writing(path):
            members = everything_under(Path(path), lambda each: not self._is_work_folder(each))
            for member in () if complete.exists() else members:
                if member.is_dir():
                    os.makedirs(self.location(member), exist_ok=True)
                elif not _is_database_log(str(member)):
                    self._add(member)
            complete.touch()
        return self.location(path)

    def is_first_to(self, action: str) -> bool:
        """True only for the first of the run's processes to ask about this action."""
        with self._writing("the job"), suppress(FileExistsError):
            Path(self._folder, action).touch(exist_ok=False)
            return True
        return False

    def _is_work_folder(self, path: Path) -> bool:
        """The run's work folder may be inside a folder that is being copied."""
        if not path.is_dir():
            return False
        real, scratch = path.resolve(), Path(self._not_copied[1])
        return real == scratch or (real == scratch.parent and real.suffix == ".mapmill")

    def link_neighbours(self, left_out: Container[str] = ()) -> None:
        """Symlink the originals' sibling files, for a script that opens files beside itself.

        Nothing may be pinned after this.
        """
        for location, inner, _ in os.walk(self._root):
            if self._tree_marker(folder := self.original(location) or "/").exists():
                inner.clear()
                continue
            with self._writing(folder), suppress(PermissionError, FileNotFoundError):
                for name in os.listdir(folder):
                    path = os.path.join(folder, name)
                    if not (path in left_out or name == "__pycache__" or _is_database_log(path)):
                        with suppress(FileExistsError):
                            os.symlink(path, self.location(path))

    def digest(self, path: str | Path) -> str:
        """The digest of the version that the run reads, or empty if none. Pins a script."""
        copy = self.pin(path) if self.has(path) or is_own_script(str(path)) else str(path)
        if not os.path.isfile(copy):
            return ""
        # A large file's digest includes its ctime, which a copy does not keep.
        if os.path.getsize(copy) > HASHED_BYTES and stamp_of(copy)[:2] == stamp_of(path)[:2]:
            return content_digest(Path(path))
        return content_digest(Path(copy))

    def is_outdated(self, path: str) -> bool:
        """Whether the original now differs from its copy."""
        return self.has(path) and (
            not os.path.isfile(path) or content_digest(Path(path)) != self.digest(path)
        )
