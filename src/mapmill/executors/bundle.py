"""Zips the job's code and side files for the Ray and remote executors, which each load lazily."""

import filecmp
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from mapmill.driver.code_bundle import entry_of, members_of, sendable
from mapmill.driver.driver import RunContext
from mapmill.spec.job import JobCode, RunSpec
from mapmill.storage.archives import write_zip


def _members(run_context: RunContext, files: dict[str, str]) -> Iterator[tuple[str, Path]]:
    for name, path in sendable(run_context.sources, run_context.spec.code, run_context.scratch):
        yield f"code/{name}", path
    for name, given in run_context.spec.files.items():
        for inner, path in members_of(Path(given)):
            yield f"{files[name]}/{inner}".removesuffix("/."), path


def write_bundle(run_context: RunContext, location: str, secret: str | None = None) -> RunSpec:
    """Return the run's spec with paths relative to the bundle. The secret file is left out."""
    spec = run_context.spec
    files = {
        name: f"files/{at}/{os.path.basename(path)}"
        for at, (name, path) in enumerate(spec.files.items())
    }
    members = _members(run_context, files)
    if secret:  # By content, since a member may be the run's copy of it.
        members = (each for each in members if not filecmp.cmp(each[1], secret, shallow=False))
    write_zip(location, members)
    return replace(spec, code=JobCode(f"code/{entry_of(spec.code)}"), files=files)
