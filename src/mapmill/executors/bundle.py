"""The job's code and side files as one zip, for workers that share no disk with us."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from mapmill.runner.loop import Engagement
from mapmill.runner.sources import files_under, source_files
from mapmill.spec.errors import UsageError
from mapmill.spec.job import JobCode, RunSpec
from mapmill.spec.units import MB, format_size
from mapmill.storage.local import naming

_MAX_CODE_BYTES = 256 * MB


def _code(engagement: Engagement) -> Iterator[tuple[str, Path]]:
    code, size = engagement.spec.code, 0
    inputs = (
        {os.path.realpath(file.blob.location) for file in engagement.inputs}
        if os.path.isdir(code.path)
        else ()
    )
    for name, path in source_files(code).items():
        if os.path.realpath(path) not in inputs or path.suffix == ".py":
            size += path.stat().st_size
            if size > _MAX_CODE_BYTES:
                raise UsageError(
                    f"the job's code is over {format_size(_MAX_CODE_BYTES)} with {name}: "
                    "keep data out of its folder, and pass it with --file"
                )
            yield name, path


def write_bundle(engagement: Engagement, location: str) -> RunSpec:
    """Return the run's spec with paths that are relative to the bundle."""
    spec = engagement.spec
    files = {
        name: f"files/{at}/{os.path.basename(path)}"
        for at, (name, path) in enumerate(spec.files.items())
    }
    with (
        naming("write", location),
        zipfile.ZipFile(location, "w", strict_timestamps=False) as bundle,
    ):
        for name, path in _code(engagement):
            bundle.write(path, f"code/{name}")
        for name, given in spec.files.items():
            bundle.write(given, files[name])
            for path in files_under(Path(given)):
                bundle.write(path, f"{files[name]}/{path.relative_to(given)}")
    entry = "code" if os.path.isdir(spec.code.path) else f"code/{os.path.basename(spec.code.path)}"
    return replace(spec, code=JobCode(entry), files=files)
