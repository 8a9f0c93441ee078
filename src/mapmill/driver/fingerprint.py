"""A run's fingerprint: digests of all that its results depend on, under names that users know.

`--resume` and `--incremental` reuse earlier work only if the fingerprint is unchanged.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from mapmill.driver.code_bundle import RunSnapshot
from mapmill.driver.options import Options
from mapmill.spec.job import InputFile, JobCode
from mapmill.spec.version import VERSION
from mapmill.storage.snapshot import Snapshot

_NAMED_INPUTS = 10_000


def digest(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def is_code(name: str) -> bool:
    """Whether this part of a fingerprint is code, which `--keep` allows to change."""
    return name == "the job" or name.startswith("the code in ")


def changed_modules(loaded: Iterable[tuple[str, str]], code: Snapshot) -> list[str]:
    """The paths that have changed, among the (path, digest) pairs that workers had loaded."""
    return sorted({path for path, was in loaded if code.digest(path) != was})


def input_version(file: InputFile) -> str:
    return f"{file.blob.size} {file.blob.version} {file.stamp}"


def _installed_packages() -> list[str]:
    """Their folders' names hold their versions."""
    folders = (Path(folder) for folder in sys.path if folder)
    return sorted(each.name for folder in folders for each in folder.glob("*.*-info"))


def settings_fingerprint(code: JobCode, snapshot: RunSnapshot, options: Options) -> dict[str, str]:
    """Covers all but the inputs. Parameters may be secrets, so only their digests are kept."""
    settings: dict[str, object] = {
        "Mapmill's version": VERSION,
        "Python's version": sys.version_info[:2],
        "the job": code.digest or os.path.basename(code.path),
        "the job's arguments": options.arguments,
        "--reducers": options.reducers,
        "--split-size": options.split_bytes,
        "--input-format": options.input_format,
        "--encoding": options.encoding,
        "--encoding-errors": options.encoding_errors,
        "--csv": sorted(options.csv.items()),
        "--exact-csv": options.exact_csv,
        "--output-format": options.format,
        "--compress": options.compression,
        "--compress-level": options.compression_level,
        "--incremental": options.incremental,
        **{f"--param {name}": value for name, value in options.params.items()},
    }
    if options.incremental:
        # Left out for --resume, since installing a package may be what fixes the job.
        settings |= {"the code in installed packages": (sys.version, _installed_packages())}
    return {
        **{name: digest(value) for name, value in settings.items()},
        **{f"the code in {name}": value for name, value in snapshot.source_digests().items()},
        **{
            f"{'the code in' if name in options.scripts else '--file'} {name}": digest(
                snapshot.side_digests(path)
            )
            for name, path in options.files.items()
        },
    }


def inputs_fingerprint(files: Sequence[InputFile]) -> dict[str, str]:
    """Only the first files are named one by one, since a run may have millions."""
    versions = {f"input {file.name}": input_version(file) for file in files[:_NAMED_INPUTS]}
    names, rest = hashlib.sha256(), hashlib.sha256()
    for at, file in enumerate(files):
        names.update(ascii(file.name).encode())
        if at >= _NAMED_INPUTS:
            rest.update(ascii(input_version(file)).encode())
    later = f"one of the inputs after the first {_NAMED_INPUTS:,}"
    return {**versions, later: rest.hexdigest(), "the list of inputs": names.hexdigest()}
