"""Find the rows of a regular chunk of CSV with numpy, and parse them with Arrow.

Python's `csv` module defines how CSV is read. A chunk is regular if the checks here prove that
Arrow reads it in the same way. Any other chunk is left to that module, as is every error.
"""

import codecs
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mapmill.columns.arrays import Numbers
from mapmill.spec.tasks import CsvHeader
from mapmill.spec.units import KB, MB

# Measured: Python parses about this much in the time that Arrow takes to set up one column.
_SMALLEST_BYTES = 4 * KB
# A larger chunk holds a very long row, of which the checks and Arrow would make further copies.
_LARGEST_BYTES = 2 * MB
_LF, _CR = b"\n\r"


@dataclass(frozen=True, slots=True)
class RegularRows:
    """The finished rows at the start of a chunk: valid UTF-8, with well-formed quotes."""

    size_bytes: int
    lines: int
    # One is no longer than its separators, so it is empty or lacks fields.
    has_short_row: bool
    # A quoted field holds a line end.
    has_multiline_row: bool


def _is_plain_text(data: bytes, header: CsvHeader) -> bool:
    """Whether it is UTF-8 in which only separators, quotes and line ends mean anything."""
    if header.padded or not (header.separator + header.quote).isascii():
        return False
    if b"\0" in data:  # Arrow's vectorized search stops at it.
        return False
    if header.escape and header.escape.encode() in data:
        return False
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _quotes_enclose_fields(text: Numbers, quotes: Numbers, header: CsvHeader) -> bool:
    """Whether quotes open and close fields in turn. A doubled quote closes and opens again."""
    allowed = np.zeros(256, bool)
    allowed[[_LF, _CR, *(header.separator + header.quote).encode()]] = True
    # At either end of the text, clipping gives the quote itself, which is allowed.
    neighbors = text.take(np.concatenate([quotes[::2] - 1, quotes[1::2] + 1]), mode="clip")
    return bool(allowed.take(neighbors).all())


def regular_rows(data: bytes, header: CsvHeader) -> RegularRows | None:
    """None unless a line end is inside a field exactly if an odd number of quotes precede it."""
    # Arrow drops a byte order mark.
    if not _SMALLEST_BYTES <= len(data) <= _LARGEST_BYTES or data.startswith(codecs.BOM_UTF8):
        return None
    if not (header.checked or _is_plain_text(data, header)):
        return None
    text = np.frombuffer(data if data.endswith((b"\n", b"\r")) else data + b"\n", np.uint8)
    is_end = text == _LF
    if b"\r" in data:
        is_lone_cr = text == _CR
        is_lone_cr[:-1] &= ~is_end[1:]
        is_end |= is_lone_cr
    if header.checked:
        return RegularRows(len(data), int(np.count_nonzero(is_end[: len(data)])), False, False)
    row_ends = line_ends = np.flatnonzero(is_end)
    if header.quote and header.quote.encode() in data:
        quotes = np.flatnonzero(text == ord(header.quote))
        if not _quotes_enclose_fields(text, quotes, header):
            return None
        row_ends = line_ends[np.searchsorted(quotes, line_ends) & 1 == 0]
    if not len(row_ends) or (header.doubts_quotes and len(row_ends) < len(line_ends)):
        return None
    size_bytes = min(int(row_ends[-1]) + 1, len(data))
    lengths = np.diff(row_ends, prepend=-1) - 1 - (text.take(row_ends - 1, mode="clip") == _CR)
    lines = int(np.searchsorted(line_ends, size_bytes))
    has_multiline_row = bool(line_ends[len(row_ends) - 1] != row_ends[-1])
    return RegularRows(
        size_bytes, lines, bool(lengths.min() < len(header.names)), has_multiline_row
    )


def parse_regular(
    data: bytes, header: CsvHeader, columns: tuple[str, ...] | None
) -> pa.RecordBatch | None:
    """Regular rows as columns of text, or None if one is ragged or Python would be faster."""
    names = header.names
    # To Arrow, an empty list means every column.
    wanted = [name for name in names if columns is None or name in columns] or names[:1]
    if len(data) < _SMALLEST_BYTES * len(wanted) or len(set(names)) < len(names):
        return None
    from pyarrow import csv

    # One of Arrow's threads releases the input, and must not need Python, which may be exiting.
    (copy := pa.BufferOutputStream()).write(data)
    try:
        table = csv.read_csv(
            copy.getvalue(),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=header.separator,
                quote_char=header.quote or False,
                newlines_in_values=True,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=wanted,
            ),
        )
    except (pa.ArrowInvalid, UnicodeEncodeError):  # The second is for a name that is not UTF-8.
        return None
    return table.combine_chunks().to_batches()[0]
