"""From a split's stored bytes to UTF-8 chunks that end where a line does.

A line ends at LF, CRLF or CR, as it does for Python's `open`. A split owns the lines that begin in
it, so every line is read once whatever the split size.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from mapmill.formats.compression import decompress
from mapmill.formats.records import BadRecord, Reading
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB, MB, format_size
from mapmill.storage.base import read_chunks

_COMPRESSED_READ_BYTES = 64 * KB
_LINE_END = re.compile(rb"\r\n?|\n")
_UNDECODED = re.compile("[\udc80-\udcff]")
# Bytes that another encoding cannot decode become a byte that UTF-8 cannot, on the same line.
_KEEP_BAD = "mapmill.keep_bad"
codecs.register_error(_KEEP_BAD, lambda error: ("\udcff", error.end))


def count_lines(data: bytes) -> int:
    count = data.count(b"\n")
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def with_line_feeds(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def decode(data: bytes, reading: Reading) -> tuple[str, bool]:
    """The text, and whether it is sound. If not, `require_decoded` finds the lines at fault."""
    try:
        return data.decode("utf-8", reading.encoding_errors), True
    except UnicodeDecodeError:
        return data.decode("utf-8", "surrogateescape"), False


def require_decoded(text: str, reading: Reading) -> str:
    if _UNDECODED.search(text):
        raise BadRecord(
            f"not valid {reading.encoding}: name the file's encoding with --encoding "
            "(such as latin-1 or utf-16), or pass --encoding-errors replace"
        )
    return text


def _range(reading: Reading, split: Split, start: int, end: int, size: int) -> Iterator[bytes]:
    done_bytes = 0
    for chunk in read_chunks(reading.store, split.blob, start, end, size, ahead=True):
        yield chunk
        done_bytes += len(chunk)
        reading.advance(done_bytes)


def stored_bytes(reading: Reading, split: Split, start: int, end: int) -> Iterator[bytes]:
    """A range of a plain file, or all of a compressed one, decompressed."""
    if not split.compression:
        return _range(reading, split, start, end, reading.batch_bytes)
    chunks = _range(reading, split, 0, split.blob.size, _COMPRESSED_READ_BYTES)
    return decompress(chunks, split.compression, split.source, reading.batch_bytes)


class Text:
    def __init__(self, reading: Reading, split: Split) -> None:
        self._reading, self._split = reading, split
        # Lines of this split so far. The consumer counts them, as it has to find them anyway.
        self.seen = 0
        self._start, self._end = split.start, split.end
        if split.start:
            self._start = self._line_start(split.start, split.end)
        if self._start >= split.end:
            self._end = self._start
        elif split.end < split.blob.size:
            self._end = self._line_start(split.end, split.end + MAX_LINE_BYTES + 2)

    def _line_start(self, offset: int, limit: int) -> int:
        """The first position from `offset` on where a line begins, or else `limit`."""
        blob = self._split.blob
        limit, at, step = min(limit, blob.size), offset - 1, 4 * KB
        while at < limit:
            # One byte more than a step, to see the LF of a CRLF.
            data = self._reading.store.read(blob, at, min(at + step + 1, blob.size))
            if (b"\n" in data or b"\r" in data) and (found := _LINE_END.search(data)):  # noqa: SIM102
                if found.start() < step:
                    return at + found.end()
            at, step = at + step, min(4 * step, 4 * MB)
        return limit

    @cached_property
    def _first_line(self) -> int:
        before = read_chunks(self._reading.store, self._split.blob, 0, self._start, MB)
        lines, previous = self._split.first_line or 1, b""
        for chunk in before:
            lines += count_lines(chunk) - (previous + chunk[:1] == b"\r\n")
            previous = chunk[-1:]
        return lines

    def place(self, index: int, text: str) -> Place:
        """The place of this split's line number `index`, counted from 0."""
        return Place(text, self._split.source, self._first_line + index)

    def too_long(self, beginning: bytes, advice: str = "") -> TaskError:
        message = f"a record is longer than the limit of {format_size(MAX_LINE_BYTES)}{advice}"
        place = self.place(self.seen, beginning[:KB].decode(errors="replace"))
        return TaskError(Failure(message, place, final=True))

    def chunks(self) -> Iterator[bytes]:
        chunks = self._whole_lines(self.utf8())
        if self._start == 0 and self._split.first_line is None:  # noqa: SIM102
            if first := next(chunks, b"").removeprefix(codecs.BOM_UTF8):
                yield first
        yield from chunks

    def utf8(self) -> Iterable[bytes]:
        reading = self._reading
        chunks = stored_bytes(reading, self._split, self._start, self._end)
        if reading.encoding == "utf-8" or self._split.first_line is not None:
            return chunks
        return self._transcode(chunks)

    def _transcode(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        reading = self._reading
        errors = _KEEP_BAD if reading.encoding_errors == "strict" else reading.encoding_errors
        try:
            for text in codecs.iterdecode(chunks, reading.encoding, errors):
                yield text.encode("utf-8", "surrogateescape")
        except UnicodeError as error:
            message = f"{self._split.source} cannot be read with --encoding {reading.encoding}"
            raise TaskError(Failure(f"{message}: {error}", final=True)) from None

    def _whole_lines(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        pending: list[bytes] = []
        pending_bytes = 0
        for chunk in chunks:
            # A CR at the very end may be the first half of a CRLF.
            end = chunk.rfind(b"\n") + 1
            end = max(chunk.rfind(b"\r", end, -1) + 1, end)
            if pending_bytes + len(chunk) > MAX_LINE_BYTES:
                found = _LINE_END.search(chunk)
                ended = pending[-1].endswith(b"\r")
                if (
                    not ended
                    and pending_bytes + (found.start() if found else len(chunk)) > MAX_LINE_BYTES
                ):
                    raise self.too_long(b"".join(pending[:2]))
            if end or (pending and pending[-1].endswith(b"\r")):
                data = b"".join([*pending, chunk[:end]])
                pending, pending_bytes = [], 0
                yield data
            if end < len(chunk):
                pending.append(chunk[end:])
                pending_bytes += len(chunk) - end
        if pending:
            yield b"".join(pending)
