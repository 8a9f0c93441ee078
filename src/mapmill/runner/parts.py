"""What an output's parts are called, and its manifest."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from mapmill.runner.options import Options
from mapmill.scheduling.effects import Publish
from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged
from mapmill.spec.formats import extension_of
from mapmill.spec.manifest import FORMAT_VERSION, REJECTED_NAME, Manifest, ManifestPart
from mapmill.spec.version import VERSION


@dataclass(frozen=True)
class Output:
    """An output that is ready to be published."""

    manifest: Manifest
    # Where each of the manifest's parts lies now. Those of a single file may be joined already.
    parts: Sequence[Blob]
    # Lists of skipped records, to be laid end to end.
    rejected: Sequence[Blob]


def name_parts(order: Publish, options: Options) -> Output:
    tasks = order.outcome.parts
    extension = extension_of(options.format, options.compression)
    digits = max(len(str(len(tasks) - 1)), 5)
    parts = []
    for number, done in enumerate(tasks):
        stem = f"mr-out-{number}" if options.format == "mr-out" else f"part-{number:0{digits}}"
        for file, blob in zip(done.result.files, done.blobs(), strict=True):
            name = posixpath.join(file.subfolder, stem + extension)
            parts.append((file.subfolder, ManifestPart(name, file.size, file.pairs), blob))
    parts.sort(key=lambda entry: entry[0])
    manifest = Manifest(
        mapmill=VERSION,
        format_version=FORMAT_VERSION,
        output_format=options.format,
        compression=options.compression,
        parts=tuple(part for _, part, _ in parts),
        counters=dict(sorted(order.outcome.counters.items())),
        rejected=order.rejected_count,
        null_keys=order.outcome.null_keys,
    )
    return Output(manifest, [blob for _, _, blob in parts], list(order.rejected))


def rejected_beside(target: str, single: bool) -> str:
    """Its name begins with `_`, so that a run on the folder does not take it for data."""
    folder, name = posixpath.split(target)
    return (
        posixpath.join(folder, f"_{name}.rejected.jsonl") if single else f"{target}/{REJECTED_NAME}"
    )


def gone_while_publishing(location: str) -> Damaged:
    return Damaged(location, "has disappeared during publishing: run the job again")
