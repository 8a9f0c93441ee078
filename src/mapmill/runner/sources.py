"""The files that a job's code consists of, found without running any of it."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from mapmill.spec.errors import UsageError
from mapmill.spec.formats import MAX_CODE_BYTES
from mapmill.spec.job import PICKLED_JOB, JobCode
from mapmill.spec.manifest import MANIFEST_NAME
from mapmill.spec.units import format_size
from mapmill.storage.local import naming

_CODE_SUFFIXES = (".py", ".so")
# They grow while the job runs, and are no part of it.
_LOG_SUFFIXES = (".log", ".out", ".err")


def everything_under(
    path: Path, wanted: Callable[[Path], bool] = bool, above: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """The path and all in it. Follows links, except one back to a folder that it lies in."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:
        yield path
        with naming("read", str(path)):
            inner = sorted(filter(wanted, path.iterdir()))
        for each in inner:
            yield from everything_under(each, wanted, above | {real})


def members_of(given: Path) -> Iterator[tuple[str, Path]]:
    return ((str(path.relative_to(given)), path) for path in everything_under(given))


def _may_be_code(path: Path) -> bool:
    """Not hidden, a cache, a log, a virtual environment or a run's output."""
    if path.name.startswith((".", "__pycache__")) or path.suffix in _LOG_SUFFIXES:
        return False
    return not any(os.path.exists(path / name) for name in ("pyvenv.cfg", MANIFEST_NAME))


def _files_under(folder: Path) -> Iterator[Path]:
    return filter(Path.is_file, everything_under(folder, _may_be_code))


def _nodes_of(path: Path) -> Iterator[ast.AST]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError, OSError, RecursionError):
        return iter(())  # Loading the job will say what is wrong.


def _listed_files(path: Path) -> dict[str, Path]:
    """Those beside it that an MRJob names in FILES or DIRS."""
    lists = [
        node.value
        for node in _nodes_of(path)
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


def _names_in(path: Path) -> Iterator[tuple[str, bool]]:
    """Top-level names that a module may import, each with whether it surely does."""
    for node in _nodes_of(path):
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], True) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0], True
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # As in importlib.import_module("helper").
            yield node.value.partition(".")[0], False


def _module_files(root: Path, name: str, surely: bool) -> Iterator[Path]:
    if not name.isidentifier() or len(name) > 100:
        return
    yield from filter(Path.is_file, (root / f"{name}{end}" for end in (".py", *EXTENSION_SUFFIXES)))
    if (root / name / "__init__.py").is_file():
        yield from _files_under(root / name)
    elif surely and name not in sys.stdlib_module_names and (root / name).is_dir():
        yield from (path for path in _files_under(root / name) if path.suffix in _CODE_SUFFIXES)


def _imported(names: Iterable[tuple[str, bool]], root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    pending, seen = list(names), set()
    while pending:
        if (wanted := pending.pop()) in seen:
            continue
        seen.add(wanted)
        for path in _module_files(root, *wanted):
            if (name := str(path.relative_to(root))) not in found:
                found[name] = path
                pending += _names_in(path) if path.suffix == ".py" else ()
    return found


def source_files(code: JobCode, data: Iterable[str]) -> dict[str, Path]:
    """By path relative to the job's folder, which may also hold the run's data."""
    path = Path(code.path)
    if not code.path:
        found = (_imported([(name, True)], Path(root)) for name, root in code.modules)
        return {name: file for files in found for name, file in files.items()}
    if path.is_dir():
        left_out = set(map(os.path.realpath, data))
        files = (
            f for f in _files_under(path) if f.suffix == ".py" or str(f.resolve()) not in left_out
        )
        return {str(file.relative_to(path)): file for file in files}
    if path.suffix.lower() in (".zip", ".whl"):
        return {path.name: path}
    names = list(_names_in(path))
    listed = _listed_files(path) if ("mrjob", True) in names else {}
    return {path.name: path, **_imported(names, path.resolve().parent), **listed}


def entry_of(code: JobCode) -> str:
    """The job's path among its source files."""
    return "." if os.path.isdir(code.path) else os.path.basename(code.path) or f"job{PICKLED_JOB}"


def sendable(
    sources: Mapping[str, Path], code: JobCode, scratch: str
) -> Iterator[tuple[str, Path]]:
    if code.pickled:
        with naming("write in", scratch):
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
