"""Read an output back as pairs."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged, StorageError, TaskError, UsageError
from mapmill.spec.formats import READ_AS, output_kind
from mapmill.spec.hive import Partition, partition_of
from mapmill.spec.job import InputFile
from mapmill.spec.manifest import MANIFEST_NAME, Manifest, choose_an_output, decode_manifest
from mapmill.spec.table import OutputTable
from mapmill.spec.tasks import Split
from mapmill.spec.units import MB
from mapmill.storage.routing import RoutingStore

if TYPE_CHECKING:
    from mapmill.formats.records import Records

Pair = tuple[Any, Any]


def parsed(text: str) -> Any:
    """Parse a cell of text or CSV as JSON, or else return it as a string."""
    try:
        return json.loads(text, parse_constant=str) if text == text.strip() else text
    except (ValueError, RecursionError):
        return text


def _pair_of(record: Any, format: str) -> Pair:
    if format in READ_AS:
        key, separator, value = record.partition("\t" if format == "text" else " ")
        return (key, parsed(value)) if separator else (None, record)
    if not isinstance(record, dict) or record.keys() != {"key", "value"}:
        return None, record
    return record["key"], parsed(record["value"]) if format in ("csv", "tsv") else record["value"]


def _with_null_keys(records: "Records", format: str) -> Iterator[Pair]:
    """Read an output with None as a key. The string that would look like None is quoted there."""
    for row, record in enumerate(records.items):
        key, value = _pair_of(record, format)
        if format in READ_AS:
            key, value = (value, None) if key is None else (key, value)
            key = {"null": None, '"null"': "null"}.get(key, key)
        elif format in ("csv", "tsv") and not key:
            key = "" if records.place(row).text.startswith('"') else None
        yield key, value


@dataclass(frozen=True)
class OutputReader:
    """The parts of a finished output, with the format to read them in."""

    format: str
    compression: str | None
    blobs: list[Blob]
    # Whether None is a key. This comes from the manifest, since text has no null.
    null_keys: bool = False
    partition_by: tuple[str, ...] = ()
    table: OutputTable = field(default_factory=OutputTable)

    @staticmethod
    def of_folder(path: str, manifest: Manifest) -> "OutputReader":
        blobs = [Blob(os.path.join(path, part.name), part.size) for part in manifest.parts]
        return OutputReader(
            manifest.output_format,
            manifest.compression,
            blobs,
            manifest.null_keys,
            manifest.partition_by,
            replace(manifest.table or OutputTable(), partition_by=()),
        )

    @staticmethod
    def each_in(path: str, manifest: Manifest) -> dict[str, "OutputReader"]:
        """Each named output, or the only one under the empty name."""
        return {
            name: OutputReader.of_folder(os.path.join(path, name), manifest.output(name))
            for name in manifest.outputs
        } or {"": OutputReader.of_folder(path, manifest)}

    @staticmethod
    def at(path: str) -> "OutputReader":
        if "" not in (found := OutputReader.each_at(path)):
            raise choose_an_output(path, (os.path.join(path, name) for name in found))
        return found[""]

    @staticmethod
    def each_at(path: str) -> dict[str, "OutputReader"]:
        store, (format, compression) = RoutingStore(), output_kind(path)
        if format and (blob := store.stat(path)):
            return {"": OutputReader(format, compression, [blob])}
        stamp = store.stat(f"{path.rstrip('/')}/{MANIFEST_NAME}")
        if stamp and (manifest := decode_manifest(store.read(stamp, 0, stamp.size))):
            return OutputReader.each_in(path, manifest)
        problem = "is not an output of Mapmill" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{path} {problem}")

    def _partition(self, blob: Blob) -> Partition:
        """The columns that a part lacks, because its folders name them."""
        levels = len(self.partition_by) if self.format == "parquet" else 0
        return partition_of("/".join(blob.location.split("/")[-levels - 1 :]))

    def as_inputs(self) -> list[InputFile]:
        format = READ_AS.get(self.format, self.format)
        return [
            InputFile(blob.location, blob, format, partition=self._partition(blob))
            for blob in self.blobs
        ]

    def pairs(self, decode: Callable[[Any], list[Any]] | None = None) -> Iterator[Pair]:
        """`decode` turns a column of the pairs format into its values."""
        from mapmill.columns import values
        from mapmill.columns.pairs import Pairs

        for batch in self.batches():
            if isinstance(batch, Pairs):
                items = (decode or values.decode)(batch.values)
                yield from zip(values.decode(batch.keys), items, strict=True)
            elif self.null_keys:
                yield from _with_null_keys(batch, self.format)
            else:
                yield from (_pair_of(record, self.format) for record in batch.items)

    def batches(self, wants_table: bool = False) -> Iterator[Any]:
        """`Pairs` from the pairs format, and `Records` from the others."""
        from mapmill.formats.readers import read
        from mapmill.formats.records import ReadContext, refuse

        reading = ReadContext(
            RoutingStore(), "utf-8", "strict", MB, refuse, lambda _: None, wants_table
        )
        compression = None if self.format == "parquet" else self.compression
        for file in self.as_inputs():
            split = Split(file.name, file.blob, file.format or "", compression, 0, file.blob.size)
            split = replace(split, partition=file.partition)
            if self.format in ("csv", "tsv"):
                split = replace(split, first_line=1)
            try:
                yield from read(reading, split)
            except Damaged:
                raise StorageError(
                    f"{file.name} is missing, or is not as its run wrote it"
                ) from None
            except TaskError as error:
                raise StorageError(error.failure.render()) from None
