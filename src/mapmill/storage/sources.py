"""Tell a user's own source files from others, and find what they import without running them."""

import ast
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from mapmill.spec.manifest import MANIFEST_NAME
from mapmill.storage.local import os_errors

_NOT_THE_USERS = (os.path.dirname(os.__file__) + "/", f"{Path(__file__).parents[1]}/")
_INSTALLED = ("/site-packages/", "/dist-packages/", "/mapmill/packages/")
_SCRIPT_SUFFIXES = (".py", ".sh", ".awk", ".sed", ".jq", ".pl", ".rb", ".js", ".R", ".lua", ".php")
CODE_SUFFIXES = (".py", ".so")
# They grow while the job runs, and are no part of it.
_LOG_SUFFIXES = (".log", ".out", ".err")


def is_own(path: str) -> bool:
    """Not Python's, Mapmill's or an installed package's."""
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
