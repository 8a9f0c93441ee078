"""Read the entries of tar and zip archives, in the order in which they are stored.

A damaged or truncated archive is always an error.
"""

import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mapmill.formats.records import ReadContext
from mapmill.formats.signatures import identify, wrong_type
from mapmill.formats.text import peek, stored_bytes
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB
from mapmill.storage.base import BlobFile

_ZIP_ENCRYPTED, _ZIP_UTF8_NAME = 0x1, 0x800
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, EOFError, ValueError)


@dataclass(slots=True)
class ArchiveEntry:
    """A file or link in an archive. It can be read only until the next entry is asked for."""

    name: str
    size: int
    # Reads exactly this many more bytes.
    read: Callable[[int], bytes]
    # Of a link: its target, and whether that is relative to the link's own folder.
    link: tuple[str, bool] | None = None
    # The shares of the archive at which it begins and ends.
    span: tuple[float, float] = (0, 0)


def _damaged(source: str, kind: str, why: object) -> TaskError:
    message = f"{source} is cut short, damaged or not a {kind} archive: {why}"
    return TaskError(Failure(message, final=True))


def _require_archive(split: Split, head: bytes) -> None:
    if (found := identify(head)) and found.name != (expected := f"a {split.format} archive"):
        raise wrong_type(split.source, found, expected)


class _ForwardFile:
    """Chunks as a file that can seek forward only."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk, self._position = chunks, io.BytesIO(), 0

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def read(self, size: int) -> bytes:
        parts = [self._chunk.read(size)]
        while (size := size - len(parts[-1])) and (chunk := next(self._chunks, b"")):
            self._chunk = io.BytesIO(chunk)
            parts.append(self._chunk.read(size))
        self._position += len(data := b"".join(parts))
        return data

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a member's size is wrong")
        while self._position < position and self.read(min(position - self._position, 256 * KB)):
            pass


def tar_entries(reading: ReadContext, split: Split) -> Iterator[ArchiveEntry]:
    has_ended = True

    class StrictHeader(tarfile.TarInfo):
        """Left alone, `tarfile` takes a damaged or missing header for the end of the archive."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal has_ended
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                    has_ended = True
                elif not isinstance(error, tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
                    raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None
                raise
            has_ended = False
            return header

    def read(member: Any, size: int) -> bytes:
        try:
            return member.read(size)  # type: ignore[no-any-return]
        except tarfile.TarError as error:
            raise _damaged(split.source, "tar", error) from None

    reached, unpacked_bytes = 0.0, 0

    def reach(share: float) -> None:
        nonlocal reached
        reached = share

    def unpacked() -> Iterator[bytes]:
        nonlocal unpacked_bytes
        for chunk in stored_bytes(replace(reading, reach=reach), split, 0, split.end):
            unpacked_bytes += len(chunk)
            yield chunk

    head, chunks = peek(unpacked())
    if head[257:262] != b"ustar":
        _require_archive(split, head)
    if not head:
        return
    file: Any = _ForwardFile(chunks)
    try:
        # Reading past the zeros at its end finds appended archives, and the compression's checksum.
        archive: Any = tarfile.TarFile(
            fileobj=file,
            tarinfo=StrictHeader,
            ignore_zeros=True,
            encoding="utf-8",
            errors="backslashreplace",
        )
        while header := archive.next():
            archive.members.clear()
            if header.issym() or header.islnk():
                yield ArchiveEntry(header.name, 0, bytes, (header.linkname, header.issym()))
            elif header.isreg():
                member = archive.extractfile(header)
                scale = reached / unpacked_bytes
                span = header.offset * scale, min(archive.offset * scale, 1)
                yield ArchiveEntry(header.name, header.size, partial(read, member), span=span)
            elif header.type == b"M":
                raise tarfile.ReadError("it is one volume of several")
    except (tarfile.TarError, ValueError) as error:
        raise _damaged(split.source, "tar", error) from None
    if not has_ended:
        raise _damaged(split.source, "tar", "it lacks the blocks of zeros that end one")


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and some of Windows' tools write backslashes."""
    name = info.filename.replace("\\", "/")
    try:
        return name if info.flag_bits & _ZIP_UTF8_NAME else name.encode("cp437").decode()
    except UnicodeError:
        return name


class _ZipMember:
    """A member of a zip, opened only if it is read."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, source: str) -> None:
        self._archive, self._info, self._source = archive, info, source
        self._file: Any = None

    def _open(self) -> Any:
        if self._info.flag_bits & _ZIP_ENCRYPTED:
            problem = "is encrypted: unpack the archive with its password first"
        elif (method := self._info.compress_type) not in _ZIP_METHODS:
            name = "Deflate64" if method == 9 else f"zip's method {method}"
            problem = f"is compressed with {name}, which is unsupported: unpack the archive first"
        else:
            return self._archive.open(self._info)
        message = f"{self._source}/{_zip_name(self._info)} {problem}"
        raise TaskError(Failure(message, final=True))

    def read(self, size: int) -> bytes:
        # With bzip2 and LZMA, `zipfile` decompresses as many stored bytes as it is asked for.
        step = size if self._info.compress_type <= zipfile.ZIP_DEFLATED else 4 * KB
        with _zip_errors(self._source):
            self._file = self._file or self._open()
            data = b"".join(self._file.read(min(step, size - at)) for at in range(0, size, step))
            if len(data) < size:
                raise EOFError
        return data


@contextmanager
def _zip_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (*_ZIP_ERRORS, NotImplementedError) as error:
        raise _damaged(source, "zip", str(error) or "a member ends early") from None


def zip_entries(reading: ReadContext, split: Split) -> Iterator[ArchiveEntry]:
    if not split.blob.size:
        return
    stored = BlobFile(reading.store, split.blob)
    file = io.BufferedReader(stored, max(reading.store.request_bytes(split.blob), 64 * KB))
    head = file.read(4 * KB)
    _require_archive(split, head)
    with _zip_errors(split.source):
        archive = zipfile.ZipFile(file)
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    if head.startswith(b"PK\x03\x04") and (not infos or infos[0].header_offset):
        raise _damaged(split.source, "zip", "its directory leaves out its first member")

    def read(member: _ZipMember, size: int) -> bytes:
        reading.advance(file.tell())
        return member.read(size)

    total_bytes, done_bytes = sum(info.file_size for info in infos) or 1, 0
    for info in infos:
        if (name := _zip_name(info)).endswith("/"):
            continue
        member = _ZipMember(archive, info, split.source)
        span = done_bytes / total_bytes, (done_bytes := done_bytes + info.file_size) / total_bytes
        entry = ArchiveEntry(name, info.file_size, partial(read, member), span=span)
        if stat.S_ISLNK(info.external_attr >> 16) and 0 < entry.size <= 4 * KB:
            entry.link = entry.read(entry.size).decode(errors="backslashreplace"), True
        yield entry
