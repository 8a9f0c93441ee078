"""Find the files of a job's code without running it, snapshot them, and zip them for workers."""

import ast
import filecmp
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from mapmill.spec.errors import UsageError
from mapmill.spec.formats import MAX_CODE_BYTES
from mapmill.spec.job import PICKLED_JOB, JobCode, RunSpec
from mapmill.spec.units import format_size
from mapmill.storage.local import os_errors
from mapmill.storage.snapshot import (
    CODE_SUFFIXES,
    Snapshot,
    everything_under,
    files_under,
    imported,
    is_own_script,
    modules_of_script,
    names_in,
    nodes_of,
    stamp_of,
)

_NAMED_CHANGES = 3


def members_of(given: Path) -> Iterator[tuple[str, Path]]:
    return ((str(path.relative_to(given)), path) for path in everything_under(given))


def _listed_files(path: Path) -> dict[str, Path]:
    """The files beside an MRJob's source that it names in FILES or DIRS."""
    lists = [
        node.value
        for node in nodes_of(path)
        if isinstance(node, ast.Assign)
        and re.search(r"\b(FILES|DIRS)\b", ast.unparse(node.targets[0]))
    ]
    texts = [
        node.value for each in lists for node in ast.walk(each) if isinstance(node, ast.Constant)
    ]
    names = [os.path.normpath(text.partition("#")[0]) for text in texts if isinstance(text, str)]
    inside = [name for name in names if not name.startswith((".", "/")) and len(name) < 255]
    found = (file for name in inside for file in everything_under(path.parent / name))
    return {str(file.relative_to(path.parent)): file for file in found if file.is_file()}


def source_files(code: JobCode, data: Iterable[str]) -> dict[str, Path]:
    """The job's files by path relative to its folder, leaving out the paths in `data`."""
    found = (imported([(name, True)], Path(root)) for name, root in code.modules)
    modules = {name: file for files in found for name, file in files.items()}
    return modules | _files_at(Path(code.path), data) if code.path else modules


def _files_at(path: Path, data: Iterable[str]) -> dict[str, Path]:
    if path.is_dir():
        left_out = set(map(os.path.realpath, data))
        files = (
            f for f in files_under(path) if f.suffix == ".py" or str(f.resolve()) not in left_out
        )
        return {str(file.relative_to(path)): file for file in files}
    if path.suffix.lower() in (".zip", ".whl"):
        return {path.name: path}
    names = list(names_in(path))
    listed = _listed_files(path) if ("mrjob", True) in names else {}
    return {path.name: path, **imported(names, path.resolve().parent), **listed}


def entry_of(code: JobCode) -> str:
    """The job's path among its source files."""
    if code.pickled or not code.path:
        return f"job{PICKLED_JOB}"
    return "." if os.path.isdir(code.path) else os.path.basename(code.path)


def sendable(
    sources: Mapping[str, Path], code: JobCode, scratch: str
) -> Iterator[tuple[str, Path]]:
    if code.pickled:
        with os_errors("write in", scratch):
            (pickled := Path(scratch, entry_of(code))).write_bytes(code.pickled)
        sources = {pickled.name: pickled, **sources}
    size = 0
    for name, path in sources.items():
        if (size := size + path.stat().st_size) > MAX_CODE_BYTES:
            raise UsageError(
                f"the job's code is over {format_size(MAX_CODE_BYTES)} with {name}: "
                "keep data out of its folder, and pass it with --file"
            )
        yield name, path


def write_bundle(
    spec: RunSpec, sources: Mapping[str, Path], scratch: str, secret: str | None = None
) -> tuple[RunSpec, str]:
    """Zip the code and side files, except the file `secret`, for workers on other machines.

    Return the spec with its paths relative to the bundle, and the bundle's path.
    """
    from mapmill.storage.archives import write_zip

    members = [(f"code/{name}", path) for name, path in sendable(sources, spec.code, scratch)]
    files = {}
    for at, (name, given) in enumerate(spec.files.items()):
        files[name] = f"files/{at}/{os.path.basename(given)}"
        for inner, path in members_of(Path(given)):
            members.append((f"{files[name]}/{inner}".removesuffix("/."), path))
    if secret:  # By content, since a member may be the run's copy of it.
        members = [each for each in members if not filecmp.cmp(each[1], secret, shallow=False)]
    write_zip(location := f"{scratch}/job.zip", members)
    return replace(spec, code=JobCode(f"code/{entry_of(spec.code)}"), files=files), location


class RunSnapshot:
    """The copies of the job's code and side files that a run makes as it starts.

    Digests are taken from the copies, so the journal and the cache describe what ran.
    """

    def __init__(self, scratch: str, code: JobCode, sources: Mapping[str, Path]) -> None:
        # Workers pin further modules as the running job imports them.
        self.code, self._side = Snapshot(scratch), Snapshot(scratch, "files")
        self._originals = sources
        # The modules that each side script imports.
        self._imports: dict[str, list[str]] = {}
        # Data files among the code are not copied: the job opens them through `__file__`.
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
        """A data file's digest is its times, so results read during an edit are never reused."""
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
