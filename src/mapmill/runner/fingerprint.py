"""Everything that a run's results depend on, each under a name that a user would know it by."""

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from mapmill.runner.options import Options
from mapmill.runner.sources import members_of
from mapmill.spec.job import InputFile, JobCode
from mapmill.spec.version import VERSION
from mapmill.storage.local import content_digest


def _digest(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def _side_file(given: Path) -> str:
    return _digest(
        [(name, path.is_dir() or content_digest(path)) for name, path in members_of(given)]
    )


def fingerprint(
    code: JobCode, sources: Mapping[str, Path], files: Sequence[InputFile], options: Options
) -> dict[str, str]:
    """Parameters may be secrets, so only their digests are kept."""
    settings = {
        "Mapmill's version": VERSION,
        "Python's version": sys.version_info[:2],
        "the job": code.digest or os.path.basename(code.path),
        "the job's arguments": options.arguments,
        "--reducers": options.reducers,
        "--split-size": options.split_bytes,
        "--input-format": options.input_format,
        "--encoding": options.encoding,
        "--encoding-errors": options.encoding_errors,
        "--output-format": options.format,
        "--compress": options.compression,
        **{f"--param {name}": value for name, value in options.params.items()},
    }
    return {
        **{name: _digest(value) for name, value in settings.items()},
        **{f"the code in {name}": content_digest(path) for name, path in sources.items()},
        **{f"--file {name}": _side_file(Path(path)) for name, path in options.files.items()},
        **{
            f"input {file.name}": f"{file.blob.size} {file.blob.version} {file.stamp}"
            for file in files
        },
        "the list of inputs": _digest([file.name for file in files]),
    }
