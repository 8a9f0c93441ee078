"""Turn accepted attempts' files into the output, all at once or not at all."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from mapmill.runner.options import Options
from mapmill.runner.workspace import SET_ASIDE
from mapmill.scheduling.scheduler import Publish
from mapmill.spec.errors import StorageError
from mapmill.spec.formats import COMPRESSION_EXTENSIONS, OUTPUT_EXTENSIONS
from mapmill.spec.manifest import FORMAT_VERSION, MANIFEST_NAME, REJECTED_NAME, Manifest, Part
from mapmill.spec.units import MB
from mapmill.spec.version import VERSION
from mapmill.storage.local import naming
from mapmill.storage.renames import exchange, sync


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    rejected_path: str | None


def name_parts(order: Publish, options: Options) -> tuple[Manifest, list[str]]:
    """The output's manifest, and where each of its parts lies now."""
    tasks = order.outcome.parts
    extension = OUTPUT_EXTENSIONS[options.format]
    if options.compression and options.format != "parquet":
        extension += COMPRESSION_EXTENSIONS[options.compression]
    digits = max(len(str(len(tasks) - 1)), 5)
    parts = []
    for number, done in enumerate(tasks):
        stem = f"mr-out-{number}" if options.format == "mr-out" else f"part-{number:0{digits}}"
        for file, blob in zip(done.result.files, done.blobs(), strict=True):
            name = os.path.join(file.subfolder, stem + extension)
            parts.append((file.subfolder, Part(name, file.size, file.pairs), blob.location))
    parts.sort(key=lambda entry: entry[0])
    counters: dict[str, int | float] = dict(sorted(order.outcome.counters.items()))
    listed = tuple(part for _, part, _ in parts)
    manifest = Manifest(
        VERSION,
        FORMAT_VERSION,
        options.format,
        options.compression,
        listed,
        counters,
        order.rejected_count,
    )
    return manifest, [location for _, _, location in parts]


def _copy(locations: Iterable[str], sink: BinaryIO) -> None:
    for location in locations:
        with open(location, "rb") as file:
            shutil.copyfileobj(file, sink, MB)
    sink.flush()


def _join(locations: list[str], path: str) -> None:
    os.rename(locations[0], path)
    with open(path, "ab") as sink:
        _copy(locations[1:], sink)
        os.fsync(sink.fileno())


def _build_folder(folder: str, manifest: Manifest, parts: list[str], rejected: list[str]) -> None:
    os.mkdir(folder)
    for part, location in zip(manifest.parts, parts, strict=True):
        path = os.path.join(folder, part.name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.rename(location, path)
    if rejected:
        _join(rejected, os.path.join(folder, REJECTED_NAME))
    Path(folder, MANIFEST_NAME).write_bytes(manifest.encode())
    for path in (os.path.join(folder, MANIFEST_NAME), *(path for path, _, _ in os.walk(folder))):
        sync(path)


def _swap_in(draft: str, target: str, work_folder: str) -> None:
    if not os.path.lexists(target):
        os.rename(draft, target)
    else:
        if os.path.isdir(draft) == os.path.isdir(target):
            # Whoever narrowed the old output's permissions means the same for the new one.
            os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode) | stat.S_IWUSR)
        if os.path.isfile(draft) and os.path.isfile(target):
            os.replace(draft, target)
        elif not exchange(draft, target):
            os.rename(target, os.path.join(work_folder, SET_ASIDE))
            os.rename(draft, target)
    sync(os.path.dirname(target))


def publish(
    order: Publish, options: Options, target: str, work_folder: str, check_again: Callable[[], None]
) -> Published:
    manifest, parts = name_parts(order, options)
    rejected = [blob.location for blob in order.rejected]
    draft = os.path.join(work_folder, "output")
    rejected_path = f"{target}.rejected.jsonl" if options.single else f"{target}/{REJECTED_NAME}"
    with naming("write", target):
        if options.single:
            _join(parts, draft)
            if rejected:
                _join(rejected, f"{draft}.rejected")
        else:
            _build_folder(draft, manifest, parts, rejected)
        check_again()
        if options.single and rejected:
            os.replace(f"{draft}.rejected", rejected_path)
        _swap_in(draft, target, work_folder)
        if options.single and not rejected and options.overwrite:
            Path(rejected_path).unlink(missing_ok=True)
    return Published(manifest, rejected_path if rejected else None)


def print_out(order: Publish, options: Options) -> Published:
    manifest, parts = name_parts(order, options)
    rejected_path = None
    try:
        # Not sys.stdout, whose writes may be partial under PYTHONUNBUFFERED.
        with open(sys.stdout.fileno(), "wb", closefd=False) as sink:
            _copy(parts, sink)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write to standard output: {error.strerror}") from error
    if order.rejected:
        descriptor, rejected_path = tempfile.mkstemp(REJECTED_NAME, "mapmill-")
        with naming("write", rejected_path), open(descriptor, "wb") as sink:
            _copy((blob.location for blob in order.rejected), sink)
    return Published(manifest, rejected_path)
