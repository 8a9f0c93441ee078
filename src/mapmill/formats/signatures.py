"""Detect a binary file by its first bytes, so that it is refused and not read as text.

Text may begin with "BM" or "PAR1". So a signature includes the fields that follow the magic number,
and counts only if the bytes around it are not plain text.
"""

import codecs
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure
from mapmill.spec.units import KB

HEAD_BYTES = 4 * KB


class FileType(NamedTuple):
    """A kind of binary file, and what to tell a user who gave one as text."""

    name: str
    advice: str = "leave it out, or pass --input-format bytes to get each file as one record"


def _compressed(name: str, extension: str) -> FileType:
    return FileType(name, f"unpack it, or read it from a file whose name ends in {extension}")


def _unsupported(name: str) -> FileType:
    return FileType(name, "Mapmill cannot unpack that, so unpack it first")


def _table(name: str) -> FileType:
    return FileType(name, "export its data as CSV, JSON Lines or Parquet")


_DEFLATE = _compressed("deflate-compressed data", ".deflate")
_PDF = FileType("a PDF document")
_PDF_START = rb"%PDF-\d\.\d\s.*?\d \d+ obj"
_SIGNATURES = {
    rb"\x1f\x8b\x08": _compressed("gzip-compressed data", ".gz"),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": _compressed("bz2-compressed data", ".bz2"),
    rb"\xfd7zXZ\0": _compressed("xz-compressed data", ".xz"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18..\0\0": _compressed("zstd-compressed data", ".zst"),
    rb"PK\x03\x04.{26}(xl/|mimetypeapplication/vnd.oasis.opendocument.spreadsheet"
    rb"|(\[Content_Types]|_rels/|docProps/).*xl/)": _table("a spreadsheet (.xlsx or .ods)"),
    rb"PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|word/|mimetypeapplication/)"
    rb"|\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": _table("an office document (such as .xls or .xlsx)"),
    rb"PK(\x03\x04.\0|\x05\x06\0\0|\x07\x08PK)": _compressed("a zip archive", ".zip"),
    rb".{257}ustar(\x0000|  \0)|.{99}\0([0-7 ]{6}[0-7 \0][ \0]){3}": _compressed(
        "a tar archive", ".tar (or .tar.gz and the like, if it is compressed)"
    ),
    rb"\x04\x22\x4d\x18": _unsupported("lz4-compressed data"),
    rb"\x89LZO\0": _unsupported("lzo-compressed data"),
    rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0": _unsupported("snappy-compressed data"),
    rb"\x5d\0\0..(\xff{8}|.{5}\0\0\0)\0": _unsupported("lzma-compressed data"),
    rb"\x1f\x9d[\x89-\x90]": _unsupported("data from Unix compress (.Z)"),
    rb"7z\xbc\xaf\x27\x1c": _unsupported("a 7z archive"),
    rb"Rar!\x1a\x07": _unsupported("a RAR archive"),
    rb"PAR1\x15": FileType(
        "a Parquet file", "pass --input-format parquet, or give it a name that ends in .parquet"
    ),
    rb"SQLite format 3\0": _table("a SQLite database"),
    rb".{8}DUCK.\0\0\0": _table("a DuckDB database"),
    rb"Obj\x01.*avro\.schema": _table("an Avro file"),
    rb"ORC(\n.[\n\x12].{1,99}P[\0\x01]|..\0(\n|\x28\xb5|\xe3))": _table("an ORC file"),
    rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0": FileType(
        "an Arrow file", "pass --input-format arrow, or give it a name that ends in .arrow"
    ),
    rb"SEQ\x06.[\w.$]+\.\w": _table("a Hadoop SequenceFile"),
    rb"\x89HDF\r\n\x1a\n": _table("an HDF5 file"),
    rb"\x93NUMPY[\x01-\x03]\0": _table("a numpy array"),
    rb"\x80[\x04\x05]\x95.{4}\0{4}"
    rb"|\x80[\x02\x03]([]}]|c[\w.]+\n\w+\n)q\0": _table("a pickle"),
    rb"\x89PNG\r\n\x1a\n": FileType("a PNG image"),
    rb"\xff\xd8\xff[\xc0-\xfe].*\0": FileType("a JPEG image"),
    rb"GIF8[79]a.[\0-\x08\x0e-\x1f].[\0-\x1f]": FileType("a GIF image"),
    rb"II\*\0...[\0-\x08]|MM\0\*[\0-\x08]": FileType("a TIFF image"),
    rb"BM.{4}\0{4}.{4}[\x0c\x28\x38\x40\x6c\x7c]\0\0\0": FileType("a BMP image"),
    rb"RIFF.{4}WEBPVP8": FileType("a WebP image"),
    rb"\0\0\0.ftyp": FileType("a video, sound or image in an MP4 container"),
    rb"RIFF.{4}(WAVE|AVI ).{6}\0\0|ID3[\x02-\x04]\0|OggS\0\x02|fLaC[\0\x80]\0\0\x22"
    rb"|\x1a\x45\xdf\xa3": FileType("a sound or video file"),
    rb"\x7fELF[\x01\x02]|MZ.{60}\0\0.*PE\0\0|\xcf\xfa\xed\xfe|\xca\xfe\xba\xbe\0": FileType(
        "a compiled program"
    ),
    _PDF_START: _PDF,
}
# Every byte except the control characters that text does not use.
_TEXT_BYTES = bytes([*b"\t\n\v\f\r\x1b", *range(32, 256)])


def _is_utf8(head: bytes) -> bool:
    try:
        codecs.utf_8_decode(head, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


def _is_deflate(head: bytes) -> bool:
    """Its header may be the text "x^", so what follows has to decompress."""
    if head.startswith(b"x"):
        with suppress(zlib.error):
            stream = zlib.decompressobj()
            stream.decompress(head)
            return stream.eof or len(head) == HEAD_BYTES
    return False


def _is_wide_text(head: bytes, encoding: str) -> bool:
    text = head.decode(encoding, "replace")
    is_valid = text.count("\ufffd") + text.count("\0") <= 1 + len(text) / 200
    return is_valid and len(text.encode().translate(None, _TEXT_BYTES)) <= len(text) / 2


def _looks_binary(head: bytes, controls: bytes) -> bool:
    """Whether it has many control characters, and is not UTF-16 or UTF-32 text.

    Text may have a few kinds as separators, or a run of zeros that a crash left in a log.
    """
    kinds, zeros = len(set(controls)), head.count(0)
    if _is_utf8(head):
        has_many = kinds >= 10 and zeros > len(head) / 2
    else:
        has_many = kinds > 1 and (len(controls) if kinds >= 10 else zeros) >= len(head) / 20
    if not has_many or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    return not any(_is_wide_text(head, f"utf-{kind}") for kind in ("16le", "16be", "32le", "32be"))


def identify(head: bytes, or_unknown: bool = False) -> FileType | None:
    """The type of a binary file, from its first bytes. With `or_unknown`, it needs no signature."""
    head = head[:HEAD_BYTES]
    controls = head.translate(None, _TEXT_BYTES)
    if not controls and _is_utf8(head):
        return _PDF if head.startswith(b"%PDF-") and re.match(_PDF_START, head, re.S) else None
    for signature, found in _SIGNATURES.items():
        if re.match(signature, head, re.S):
            return found
    if _is_deflate(head):
        return _DEFLATE
    return FileType("binary data") if or_unknown and _looks_binary(head, controls) else None


def wrong_type(source: str, found: FileType, expected: str) -> TaskError:
    name = "standard input" if source == "-" else source
    message = f"{name} is {found.name}, not {expected}: {found.advice}"
    return TaskError(Failure(message, final=True))
