"""Imports the user's own modules from a run's snapshot, and keeps each job's modules apart.

A module keeps its real path as `__file__` and in tracebacks; only its bytes, and the lines that
`linecache` gives for it, come from the copy. The source loader itself is wrapped, since editable
installs and `spec_from_file_location` bypass any finder.
"""

import linecache
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from mapmill.storage.snapshot import Snapshot, is_own

# Bytecode names its source's time in whole seconds, and some file systems count in twos.
_SETTLED_S = 2
_get_data, _path_stats = SourceFileLoader.get_data, SourceFileLoader.path_stats

# None outside a run.
snapshot: Snapshot | None = None
# The user's source files that this process has read from the snapshot.
read_paths: set[str] = set()
# The source of a pickled job's functions, by file and line: this machine may not have the files.
sent_lines: dict[str, dict[int, str]] = {}
# Modules that are not named after their files.
renamed: dict[str, str] = {}
# Not the file's own name, which may be that of a module in use: `random.py`, `csv.py`.
MODULE_NAME = "mapmill_job"
# The folders that the last job added to sys.path, and the modules that were loaded before it.
job_roots: list[str] = []
_earlier_modules: set[str] = set()


def pinned(path: str) -> str:
    """The path from which to read a file of the job: its copy in the snapshot, if there is one."""
    return snapshot.pin(path) if snapshot else path


def is_folder(path: str | Path) -> bool:
    """Whether it is a folder now, or was when its files were pinned."""
    return os.path.isdir(path) or bool(snapshot and os.path.isdir(snapshot.location(path)))


def resolved(path: str) -> str:
    """The path with links followed as they were when the file was pinned."""
    real = os.path.realpath(pinned(path))
    return snapshot.original(real) if snapshot else real


def pinned_source(path: str, is_module: bool = True) -> str:
    """As `pinned`, and tracebacks, debuggers and the inliner then see that version too."""
    if (copy := pinned(path)) != path:
        if is_module:
            read_paths.add(os.path.abspath(path))
        # The entry names the copy, so it stays valid just as long as the run.
        if linecache.updatecache(copy):
            linecache.cache[path] = linecache.cache.pop(copy)
    return copy


def _read(loader: SourceFileLoader, path: str) -> bytes:
    own = path == loader.path and is_own(path)
    return _get_data(loader, pinned_source(path) if own else path)


def _stats_for_bytecode(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
    """Raises OSError, which turns the bytecode cache off, unless that must match the source."""
    if is_own(path):
        written_s = min(time.time(), os.stat(copy := pinned_source(path)).st_ctime)
        with suppress(OSError):
            written_s = min(written_s, os.stat(cache_from_source(path)).st_mtime)
        if os.stat(path).st_ctime > written_s - _SETTLED_S:
            raise OSError
        return _path_stats(loader, copy)
    return _path_stats(loader, path)


def _has_module(snapshot: Snapshot, folder: str, name: str) -> bool:
    if not is_own(f"{folder}/") or not os.path.isdir(copy := snapshot.location(folder)):
        return False
    return any(os.path.exists(f"{copy}/{name}{end}") for end in ("", ".py", *EXTENSION_SUFFIXES))


class _Finder:
    """Finds a module where the run first found it, even if it has been moved or removed."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in renamed:
            return spec_from_file_location(name, loader=SourceFileLoader(name, renamed[name]))
        if not snapshot:
            return None
        folders = [each for each in (sys.path if path is None else path) if isinstance(each, str)]
        last = name.rpartition(".")[2]
        kept = [each for each in folders if _has_module(snapshot, each, last)]
        if not kept:
            return None
        search = []
        for each in folders:
            if each in kept:
                search.append(snapshot.location(each))
                # Another process may have added to it since it was listed.
                sys.path_importer_cache.pop(search[-1], None)
            search.append(each)
        if not (spec := PathFinder.find_spec(name, search)):
            return None
        if not spec.origin:  # A namespace package.
            if PathFinder.find_spec(name, path):
                return None
            spec.submodule_search_locations = [os.path.join(each, last) for each in kept]
            return spec
        real = snapshot.original(spec.origin)
        # An extension is read by the system's linker, which looks for libraries beside it.
        if real == spec.origin or (not real.endswith(".py") and snapshot.is_outdated(real)):
            return spec
        return spec_from_file_location(name, real)


def install(new: Snapshot | None) -> None:
    """Import from this snapshot for the rest of this process."""
    global snapshot
    snapshot = new
    SourceFileLoader.get_data = _read  # type: ignore[method-assign,assignment]
    SourceFileLoader.path_stats = _stats_for_bytecode  # type: ignore[method-assign,assignment]
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


@contextmanager
def installed(new: Snapshot | None = None) -> Iterator[None]:
    """With no snapshot, the one in use stays. If there is none, only stale bytecode is avoided."""
    global snapshot
    outer, nested = snapshot, _Finder in sys.meta_path
    install(new or outer)
    try:
        yield
    finally:
        snapshot = outer
        if not nested:
            SourceFileLoader.get_data = _get_data  # type: ignore[method-assign]
            SourceFileLoader.path_stats = _path_stats  # type: ignore[method-assign]
            with suppress(ValueError):
                sys.meta_path.remove(_Finder)
            read_paths.clear()


def own_file(module: object) -> str | None:
    """Its path, unless it is Python's, Mapmill's or an installed package's."""
    path = str(getattr(module, "__dict__", {}).get("__file__") or "")
    return os.path.abspath(path) if is_own(path) and os.path.isfile(path) else None


class LoadedModules:
    """Tracks the user's own modules that this process has loaded, wherever they were found."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._seen = dict(sys.modules)
        self._digests: dict[str, str] = {}

    def digests(self, used_files: Iterable[str]) -> dict[str, str]:
        """The digest of each file as it ran, by path. Installed packages are left out."""
        loaded, seen, snapshot = dict(sys.modules), self._seen, self._snapshot
        self._seen = loaded
        new = (own_file(module) for name, module in loaded.items() if seen.get(name) is not module)
        used = {snapshot.original(os.path.realpath(each)) for each in used_files}
        readable = (path for path in used if snapshot.has(path) or os.access(path, os.R_OK))
        for path in {*filter(None, new), *read_paths, *readable} - self._digests.keys():
            if not snapshot.is_scratch(path) and (digest := snapshot.digest(path)):
                self._digests[path] = digest
        return dict(self._digests)


def job_modules() -> dict[str, ModuleType]:
    """The modules of the last job that was loaded."""
    inside, found = tuple(f"{root}/" for root in job_roots), {}
    for name in sys.modules.keys() - (_earlier_modules - {MODULE_NAME}):
        path = getattr(sys.modules[name], "__file__", None) or ""
        top = name.partition(".")[0]
        if name == MODULE_NAME or any(path.startswith(root + top) for root in inside):
            found[name] = sys.modules[name]
    return found


def import_from(*folders: Path) -> None:
    """Put a job's folders on sys.path, and unload the last job's modules, whose names may clash."""
    for name in job_modules():
        del sys.modules[name]
    for root in set(job_roots) & set(sys.path):
        sys.path.remove(root)
    _earlier_modules.update(sys.modules)
    sys.path[:0] = job_roots[:] = [str(folder.resolve()) for folder in folders if is_folder(folder)]
    for root in job_roots:
        sys.path_importer_cache.pop(root, None)


def module_of(path: str) -> ModuleType:
    """Run a job file as a module."""
    import_from(Path(resolved(path)).parent)
    module = sys.modules[MODULE_NAME] = ModuleType(MODULE_NAME)
    module.__file__ = renamed[MODULE_NAME] = path
    source = Path(pinned_source(path)).read_bytes()
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module
