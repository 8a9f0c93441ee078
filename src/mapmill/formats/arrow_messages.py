"""Find and load the messages of an Arrow IPC file or stream, for Arrow to decode.

Arrow does not tell where a batch is or how large it is, and unpacks one whole in memory. So the
few fields that say so are read here, and a large body is put in a temporary file and mapped.
Fields are numbered as in Arrow's `Message.fbs` and `File.fbs`.
"""

import mmap
import struct
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mapmill.formats.records import ReadContext
from mapmill.spec.blob import Blob
from mapmill.spec.units import MB
from mapmill.storage.base import read_chunks
from mapmill.storage.local import os_errors

FILE_MAGIC, CONTINUATION = b"ARROW1", b"\xff" * 4
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
CUT_SHORT = "it is cut short or damaged"
_CODECS = {0: "lz4", 1: "zstd"}
# In place of a buffer's unpacked length, this says that it is not compressed.
_UNCOMPRESSED = struct.pack("<q", -1)
_MAX_METADATA_BYTES = 256 * MB


class _Table:
    """A table in a flatbuffer, given the position of an offset that points to it."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self.data = data
        self.at = self._follow(pointer)
        self._vtable = self.at - self._unpack("i", self.at)

    def _unpack(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise ValueError(CUT_SHORT)
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def _follow(self, pointer: int) -> int:
        return pointer + self._unpack("I", pointer)

    def position(self, field: int) -> int:
        """0 if the field is absent."""
        slot = 4 + 2 * field
        is_listed = slot < self._unpack("H", self._vtable)
        offset = self._unpack("H", self._vtable + slot) if is_listed else 0
        return offset and self.at + offset

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, at) if (at := self.position(field)) else 0

    def table(self, field: int) -> "_Table":
        if not (at := self.position(field)):
            raise ValueError(CUT_SHORT)
        return _Table(self.data, at)

    def structs(self, field: int, codes: str) -> tuple[int, list[Any]]:
        """Where a vector's items begin, and the items."""
        if not (at := self.position(field)):
            return 0, []
        start = self._follow(at) + 4
        end = start + self._unpack("I", start - 4) * struct.calcsize(codes)
        if end > len(self.data):
            raise ValueError(CUT_SHORT)
        return start, list(struct.iter_unpack(codes, self.data[start:end]))


class Header:
    """A message's metadata, and the range of its body in the file."""

    def __init__(self, metadata: bytes, body_start: int) -> None:
        self.message = message = _Table(metadata)
        self.kind, self.start = message.number(1, "B"), body_start
        self.end = body_start + message.number(3, "q")
        if self.kind not in (SCHEMA, DICTIONARY, BATCH) or self.end < self.start:
            raise ValueError(CUT_SHORT)
        self._content = message.table(2)

    @property
    def batch(self) -> _Table:
        return self._content.table(1) if self.kind == DICTIONARY else self._content

    @property
    def rows(self) -> int:
        return self.batch.number(0, "q")

    @property
    def dictionary_id(self) -> int:
        return self._content.number(0, "q")

    @property
    def extends_dictionary(self) -> bool:
        return bool(self._content.number(2, "B"))


@dataclass
class Message:
    """A loaded message."""

    metadata: bytes
    body: bytes | mmap.mmap = b""

    def buffers(self) -> list[pa.Buffer]:
        """As it is in a stream."""
        prefix = CONTINUATION + struct.pack("<i", len(self.metadata))
        return [pa.py_buffer(each) for each in (prefix, self.metadata, self.body) if len(each)]

    def release(self) -> None:
        """Give back the memory of a mapped body. What is used again is read from the disk."""
        if isinstance(self.body, mmap.mmap):
            self.body.madvise(mmap.MADV_DONTNEED)


@dataclass
class Footer:
    """An Arrow file's schema, and where its dictionaries and batches begin."""

    schema: Message
    dictionaries: list[int]
    batches: list[int]


def _schema_message(footer: _Table) -> Message:
    """The footer, behind a message that points to its schema.

    Writers differ in how they put the schema at a file's start, and Arrow would renumber the
    dictionaries if it wrote the schema again.
    """
    root, vtable = struct.pack("<I", 16), struct.pack("<5H2x", 10, 12, 8, 10, 4)
    table = struct.pack("<iIhB5x", 12, 12 + footer.table(1).at, footer.number(0, "h"), SCHEMA)
    return Message(root + vtable + table + footer.data + bytes(-len(footer.data) % 8))


class MessageReader:
    """Reads the messages of one blob. Raises ValueError if it is not valid."""

    def __init__(self, reading: ReadContext, blob: Blob) -> None:
        self._reading, self._blob = reading, blob

    def _read(self, start: int, end: int) -> bytes:
        if not 0 <= start <= end <= self._blob.size:
            raise ValueError(CUT_SHORT)
        return self._reading.store.read(self._blob, start, end) if start < end else b""

    def footer(self) -> Footer:
        end = self._blob.size - 4 - len(FILE_MAGIC)
        length, magic = struct.unpack("<I6s", self._read(end, self._blob.size))
        if magic != FILE_MAGIC or length > _MAX_METADATA_BYTES:
            raise ValueError(CUT_SHORT)
        footer = _Table(self._read(end - length, end))
        starts = ([block[0] for block in footer.structs(field, "<qi4xq")[1]] for field in (2, 3))
        return Footer(_schema_message(footer), *starts)

    def header_at(self, start: int) -> Header:
        if not (header := self._header_or_end(start)[0]):
            raise ValueError(CUT_SHORT)
        return header

    def _header_or_end(self, start: int) -> tuple[Header | None, int]:
        """The header of a message or None at the end of a stream, and where that ends."""
        prefix = self._read(start, min(start + 8, self._blob.size))
        # Before Arrow 0.15, a message began with its length.
        skipped = 4 * prefix.startswith(CONTINUATION)
        start, length = start + skipped + 4, int.from_bytes(prefix[skipped : skipped + 4], "little")
        if length > _MAX_METADATA_BYTES:
            raise ValueError(CUT_SHORT)
        metadata = self._read(start, start + length)
        header = Header(metadata, start + length) if length else None
        return header, header.end if header else start

    def stream(self) -> Iterator[Header]:
        at = 0
        while at != self._blob.size:
            header, at = self._header_or_end(at)
            if at > self._blob.size:
                raise ValueError(CUT_SHORT)
            if header:
                yield header
            elif at < self._blob.size:
                raise ValueError(f"its stream ends at byte {at:,}, and other bytes follow")

    def load(self, header: Header) -> Message:
        reading, start, end = self._reading, header.start, header.end
        if end - start <= reading.buffer_bytes or end > self._blob.size:
            message = Message(header.message.data, self._read(start, end))
        else:
            chunks = read_chunks(reading.store, self._blob, start, end, MB)
            message = Message(header.message.data, self._mapped(chunks))
        is_compressed = header.kind != SCHEMA and header.batch.position(3)
        return self._unpacked_if_large(header, message) if is_compressed else message

    def _mapped(self, chunks: Iterable[bytes]) -> mmap.mmap:
        with (
            os_errors("unpack", self._blob.location),
            tempfile.TemporaryFile(dir=self._reading.scratch) as file,
        ):
            file.writelines(chunks)
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _unpacked_if_large(self, header: Header, packed: Message) -> Message:
        """Each compressed buffer begins with its unpacked length."""
        listed_at, ranges = header.batch.structs(2, "<qq")
        if any(
            min(start, length) < 0 or start + length > len(packed.body) for start, length in ranges
        ):
            raise ValueError(CUT_SHORT)
        buffers = [memoryview(packed.body)[start : start + length] for start, length in ranges]
        sizes = [int.from_bytes(buffer[:8], "little", signed=True) for buffer in buffers]
        if sum(sizes) <= self._reading.buffer_bytes:
            return packed
        codec, metadata = (
            _CODECS.get(header.batch.table(3).number(0, "b")),
            bytearray(packed.metadata),
        )

        def chunks() -> Iterator[bytes]:
            end = 0
            for number, (buffer, size) in enumerate(zip(buffers, sizes, strict=True)):
                length = 0
                for chunk in _unpack(buffer, size, codec):
                    length += len(chunk)
                    yield chunk
                    packed.release()
                struct.pack_into("<qq", metadata, listed_at + 16 * number, end, length)
                yield bytes(-length % 8)
                end += length + -length % 8
            struct.pack_into("<q", metadata, header.message.position(3), end)

        body = self._mapped(chunks())
        return Message(bytes(metadata), body)


def _unpack(buffer: memoryview, size: int, codec: str | None) -> Iterator[bytes]:
    """The same buffer, marked as not compressed."""
    if not size:
        return
    yield _UNCOMPRESSED
    stream = pa.BufferReader(buffer[8:])
    if size < 0:
        size = len(buffer) - 8
    elif codec:
        stream = pa.CompressedInputStream(stream, codec)
    try:
        while size > 0 and (chunk := stream.read(MB)):
            size -= len(chunk)
            yield chunk
    except OSError as error:  # Arrow's word for damage, which is no fault of the disk.
        raise ValueError(f"{CUT_SHORT}: {error}") from None
    if size:
        raise ValueError(CUT_SHORT)
