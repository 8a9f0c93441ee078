"""Everything that a run's results depend on, each under a name that a user would know it by."""

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mapmill.runner.options import Options
from mapmill.runner.sources import CODE_SUFFIXES, files_under, source_files
from mapmill.spec.job import InputFile, JobCode
from mapmill.spec.units import MB
from mapmill.spec.version import VERSION
from mapmill.storage.local import naming

# A larger side file counts by its size and times, as an input does.
_HASHED_BYTES = 16 * MB


def _digest(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def _content(path: Path) -> str:
    if path.is_dir():
        return _digest(
            [(str(file.relative_to(path)), _content(file)) for file in files_under(path)]
        )
    with naming("read", str(path)):
        status = path.stat()
        if status.st_size > _HASHED_BYTES:
            return _digest((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


def fingerprint(code: JobCode, files: Sequence[InputFile], options: Options) -> dict[str, str]:
    """Parameters may be secrets, so only their digests are kept."""
    settings = {
        "Mapmill's version": VERSION,
        "Python's version": sys.version_info[:2],
        "the job": hashlib.sha256(code.pickled).digest()
        if code.pickled
        else os.path.basename(code.path),
        "--reducers": options.reducers,
        "--split-size": options.split_bytes,
        "--input-format": options.input_format,
        "--encoding": options.encoding,
        "--encoding-errors": options.encoding_errors,
        "--output-format": options.format,
        "--compress": options.compression,
        **{f"--param {name}": value for name, value in options.params.items()},
    }
    sources = {
        name: path
        for name, path in source_files(code).items()
        # A job's folder may also hold logs and data, which change for other reasons.
        if path.suffix in (*CODE_SUFFIXES, ".toml") or str(path) == code.path
    }
    return {
        **{name: _digest(value) for name, value in settings.items()},
        **{f"the code in {name}": _content(path) for name, path in sources.items()},
        **{f"--file {name}": _content(Path(path)) for name, path in options.files.items()},
        **{
            f"input {file.name}": f"{file.blob.size} {file.blob.version} {file.stamp}"
            for file in files
        },
        "the list of inputs": _digest([file.name for file in files]),
    }
