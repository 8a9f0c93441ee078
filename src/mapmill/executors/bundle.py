"""The job's code and side files as one zip, for workers that share no disk with us."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from mapmill.runner.loop import Engagement
from mapmill.runner.sources import everything_under
from mapmill.spec.errors import UsageError
from mapmill.spec.failure import SURROGATE
from mapmill.spec.job import JobCode, RunSpec
from mapmill.spec.units import MB, format_size
from mapmill.storage.local import naming

_MAX_CODE_BYTES = 256 * MB


def _members(engagement: Engagement, files: dict[str, str]) -> Iterator[tuple[str, Path]]:
    size = 0
    for name, path in engagement.sources.items():
        if (size := size + path.stat().st_size) > _MAX_CODE_BYTES:
            raise UsageError(
                f"the job's code is over {format_size(_MAX_CODE_BYTES)} with {name}: "
                "keep data out of its folder, and pass it with --file"
            )
        yield f"code/{name}", path
    for name, given in engagement.spec.files.items():
        for path in everything_under(Path(given)):
            yield f"{files[name]}/{path.relative_to(given)}".removesuffix("/."), path


def write_bundle(engagement: Engagement, location: str, secret: str | None) -> RunSpec:
    """Return the run's spec with paths relative to the bundle. The secret file is left out."""
    spec = engagement.spec
    files = {
        name: f"files/{at}/{os.path.basename(path)}"
        for at, (name, path) in enumerate(spec.files.items())
    }
    with (
        naming("write", location),
        zipfile.ZipFile(location, "w", strict_timestamps=False) as bundle,
    ):
        for name, path in _members(engagement, files):
            if SURROGATE.search(name):
                raise UsageError(f"{path} cannot be sent to workers: give it a name in UTF-8")
            if not secret or not path.samefile(secret):
                bundle.write(path, name)
    entry = "code" if os.path.isdir(spec.code.path) else f"code/{os.path.basename(spec.code.path)}"
    return replace(spec, code=JobCode(entry), files=files)
