"""Check the job and the side files that a call names."""

import os
from collections.abc import Iterable, Mapping

from mapmill.spec.errors import UsageError
from mapmill.spec.job import JobCode


def require_job_name(path: str) -> None:
    if os.path.splitext(path)[1].lower() not in ("", ".py", ".zip", ".whl"):
        raise UsageError(f"job {path} is not a .py file, a folder, a zip or a wheel")


def job_at(path: str) -> JobCode:
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise UsageError(f"job {path} does not exist")
    if os.path.isfile(path):
        require_job_name(path)
    return JobCode(path=os.path.abspath(path))


def name_files(files: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    """Side files by the names that `mr.file` knows them by."""
    named: dict[str, str] = {}
    if not isinstance(files, Mapping):
        for path in map(os.path.abspath, files):
            if named.setdefault(os.path.basename(path), path) != path:
                raise UsageError(f"two files given with --file are named {os.path.basename(path)}")
        files = named
    for path in files.values():
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise UsageError(f"--file {path}: no such file")
    return {name: os.path.abspath(path) for name, path in files.items()}
