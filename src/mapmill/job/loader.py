"""Loads a `Job` from a file, folder, zip, wheel or pickle, in the process that will run it."""

import importlib
import io
import os
import pickle
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from mapmill.job import importing
from mapmill.job.model import Job
from mapmill.job.namespace import as_job
from mapmill.spec.errors import UsageError, needing
from mapmill.spec.job import PICKLED_JOB, JobCode
from mapmill.storage.snapshot import CODE_SUFFIXES, imported, is_own, module_files, names_in

ENTRY_POINT_GROUP = "mapmill.jobs"
# The last job's pickle, if it holds functions or classes of a script's `__main__`.
pickled_script = b""


def load(code: JobCode, scratch: str, install: bool = False) -> Job:
    """With `install`, the packages that the job names are installed first."""
    global pickled_script
    pickled_script = b""
    with importing.installed():
        job = _load(code, scratch, install)
        if code.path and importing.snapshot and importing.snapshot.is_first_to("look ahead"):
            _pin_lazy_imports()
        return job


def _load(code: JobCode, scratch: str, install: bool) -> Job:
    sys.path[:0] = code.import_paths
    path = Path(code.path)
    if code.pickled:
        if code.script:
            importing.pinned_source(code.script, is_module=False)
        return unpickle(code.pickled)
    if path.suffix == PICKLED_JOB and path.is_file():
        importing.import_from(path.parent)
        return unpickle(path.read_bytes())
    if importing.is_folder(path):
        return _from_folder(path, path, install)
    if path.suffix.lower() in (".zip", ".whl"):
        return _from_folder(_unpack(path, scratch), path, install)
    return _from_file(path, install)


class _JobUnpickler(pickle.Unpickler):
    """Also loads the jobs that a server stored while commands were in `mapmill.job.command`."""

    def find_class(self, module: str, name: str) -> Any:
        moved = module == "mapmill.job.command"
        return super().find_class("mapmill.job.adapters.command" if moved else module, name)


def unpickle(data: bytes) -> Job:
    global pickled_script
    job, definitions = _JobUnpickler(io.BytesIO(data)).load()
    # With these in place, plain pickle can carry them and their instances by name.
    for each in definitions:
        setattr(sys.modules["__main__"], each.__name__, each)
    pickled_script = data if definitions else b""
    return as_job(job)


def _from_file(path: Path, install: bool) -> Job:
    if install:
        _provide_packages(path)
    try:
        return as_job(importing.module_of(str(path)))
    except ModuleNotFoundError as error:
        if error.name in ("mrjob", "distutils", "pipes") and b"mrjob" in _read(path):
            with needing("mrjob", "an MRJob"):
                raise
        raise


def _unpack(archive: Path, scratch: str) -> Path:
    """Unpacked rather than imported in place, so that data files and extensions work."""
    from mapmill.storage.archives import unzip

    folder = Path(tempfile.mkdtemp(prefix="job-", dir=scratch))
    unzip(importing.pinned(str(archive)), folder, str(archive))
    return folder


def _from_folder(folder: Path, given: Path, install: bool) -> Job:
    if install:
        _provide_packages(folder)
    if targets := _entry_points(folder):
        if len(targets) > 1:
            raise UsageError(f"{given} names {len(targets)} jobs in {ENTRY_POINT_GROUP}: keep one")
        importing.import_from(folder, folder / "src")
        module, _, attributes = targets[0].replace(" ", "").partition(":")
        found: object = importlib.import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
        return as_job(found)
    if _is_file(folder / "job.py"):
        return _from_file(folder / "job.py", install)
    # Zipping a folder puts its contents one level down.
    inner = [name for name in os.listdir(folder) if not name.startswith((".", "__MACOSX"))]
    if folder != given and len(inner) == 1 and (folder / inner[0]).is_dir():
        return _from_folder(folder / inner[0], given, install)
    raise UsageError(f"{given} has no job.py and no entry point in the group {ENTRY_POINT_GROUP}")


def _entry_points(folder: Path) -> list[str]:
    import tomllib
    from importlib.metadata import distributions

    if _is_file(project := folder / "pyproject.toml"):
        groups = tomllib.loads(_read(project).decode()).get("project", {}).get("entry-points", {})
        if ENTRY_POINT_GROUP in groups:
            return list(groups[ENTRY_POINT_GROUP].values())
    return [
        entry.value
        for distribution in distributions(path=[str(folder)])
        for entry in distribution.entry_points.select(group=ENTRY_POINT_GROUP)
    ]


def _read(path: Path) -> bytes:
    return Path(importing.pinned(str(path))).read_bytes()


def _is_file(path: Path) -> bool:
    return os.path.isfile(importing.pinned(str(path)))


def _provide_packages(path: Path) -> None:
    if path.is_dir() or b"# /// script" in path.read_bytes():
        from mapmill.job.packages import provide, requirements_of

        provide(requirements_of(path))


def _pin_lazy_imports() -> None:
    """Snapshot imports from folders that the job added to sys.path, unknown to the driver."""
    known = (*importing.job_roots, str(Path(__file__).parents[2]))
    folders = [each for each in sys.path if is_own(f"{each}/") and each not in known]
    if not (roots := [Path(each) for each in folders if os.path.isdir(each)]):
        return
    names = {
        name for path in importing.read_paths for name in names_in(Path(importing.pinned(path)))
    }
    # Following a loaded package's imports again would double the time that it took to load.
    loaded = {name for name in names if name[0] in sys.modules}
    for root in roots:
        inside = (path for name in loaded for path in module_files(root, *name))
        for path in (*inside, *imported(names - loaded, root).values()):
            if path.suffix in CODE_SUFFIXES and is_own(str(path)):
                importing.pinned(str(path))


class Imports:
    """A context in which one job's modules replace those of any other in `sys.modules`."""

    def __init__(self) -> None:
        self.roots: list[str] = []
        self._modules: dict[str, ModuleType] = {}

    def __enter__(self) -> None:
        importing.import_from(*map(Path, self.roots))
        sys.modules.update(self._modules)

    def __exit__(self, *_: object) -> None:
        self.roots, self._modules = importing.job_roots.copy(), importing.job_modules()
