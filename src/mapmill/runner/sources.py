"""The files that a job's code consists of, found without running any of it."""

import ast
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from mapmill.spec.job import JobCode

CODE_SUFFIXES = (".py", ".so")


def files_under(folder: Path) -> Iterator[Path]:
    """Leaves out what is hidden, caches, and virtual environments."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if "pyvenv.cfg" in names or os.path.realpath(parent) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _names_in(path: Path) -> Iterator[tuple[str, bool]]:
    """Top-level names that a module may import, each with whether it surely does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError, RecursionError):
        return  # Loading the job will say what is wrong.
    for node in ast.walk(tree):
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
        yield from files_under(root / name)
    elif surely and name not in sys.stdlib_module_names and (root / name).is_dir():
        yield from (path for path in files_under(root / name) if path.suffix in CODE_SUFFIXES)


def _imported(names: Iterable[tuple[str, bool]], roots: Sequence[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    pending, seen = list(names), set()
    while pending:
        if (wanted := pending.pop()) in seen:
            continue
        seen.add(wanted)
        for root in roots:
            for path in _module_files(root, *wanted):
                found.setdefault(str(path.relative_to(root)), path)
                pending += _names_in(path) if path.suffix == ".py" else ()
    return found


def _is_installed(folder: str) -> bool:
    libraries = (os.path.dirname(os.__file__), str(Path(__file__).parents[2] / "mapmill"))
    return folder.startswith(libraries) or folder.endswith(("site-packages", "dist-packages"))


def source_files(code: JobCode) -> dict[str, Path]:
    """By path relative to the job's folder. Installed packages are not among them."""
    if not code.path:
        roots = [Path(folder) for folder in code.import_paths if not _is_installed(folder)]
        return _imported(((name, True) for name in code.imports if name != "mapmill"), roots)
    path = Path(code.path)
    if path.is_dir():
        return {str(file.relative_to(path)): file for file in files_under(path)}
    if path.suffix.lower() in (".zip", ".whl"):
        return {path.name: path}
    return {path.name: path, **_imported(_names_in(path), [path.resolve().parent])}
