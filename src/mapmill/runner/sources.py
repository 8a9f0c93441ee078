"""The files that a job's code consists of, found without running any of it."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mapmill.spec.errors import UsageError
from mapmill.spec.formats import MAX_CODE_BYTES
from mapmill.spec.job import PICKLED_JOB, JobCode
from mapmill.spec.units import format_size
from mapmill.storage.local import os_errors
from mapmill.storage.sources import everything_under, files_under, imported, names_in, nodes_of


def members_of(given: Path) -> Iterator[tuple[str, Path]]:
    return ((str(path.relative_to(given)), path) for path in everything_under(given))


def _listed_files(path: Path) -> dict[str, Path]:
    """Those beside it that an MRJob names in FILES or DIRS."""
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
    """By path relative to the job's folder, which may also hold the run's data."""
    path = Path(code.path)
    if not code.path:
        found = (imported([(name, True)], Path(root)) for name, root in code.modules)
        return {name: file for files in found for name, file in files.items()}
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
    return "." if os.path.isdir(code.path) else os.path.basename(code.path) or f"job{PICKLED_JOB}"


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
