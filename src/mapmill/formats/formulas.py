"""Detect text that a spreadsheet would run as a formula, to prevent CSV injection.

All text that begins with `=` is a formula. After `+`, `-` or `@` it is one if it calls something,
refers to a cell or does arithmetic. Numbers and plain words are not formulas.
"""

import re
import unicodedata

import numpy as np

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers

_INVISIBLE = r"\x00-\x1f\x7f\u200b-\u200f\u2060\ufeff"
# With the small and the full-width forms of the signs, which some spreadsheets take for them.
_SIGNED = re.compile(rf"[\s{_INVISIBLE}]*+[-=+@\ufe62\ufe63\ufe66\ufe6b\uff0b\uff0d\uff1d\uff20]")
# The first bytes of all that `_SIGNED` matches, in UTF-8.
_MAY_BEGIN = np.zeros(256, bool)
_MAY_BEGIN[[*range(0x21), *b"-=+@\x7f\xc2\xe1\xe2\xe3\xef"]] = True
_IGNORED = re.compile(f"[{_INVISIBLE}]")

# The quantifiers are possessive, so that the time is linear in the length of any text.
_NUMBER = r"[0-9.][0-9.,]*+(?:[eE][-+]?[0-9]++)?+"
_CELL = r"\$?[A-Za-z]{1,3}\$?[0-9]++"
_RANGE = rf"{_CELL}(?::{_CELL})?+|\$?[A-Z]{{1,3}}:\$?[A-Z]{{1,3}}"
_VALUE = rf'(?:{_RANGE}|{_NUMBER}|(?i:true|false))(?!\w)|(?:"[^"]*+")++|\{{[^}}]*+\}}'
_NAME = r"[^\W\d][\w.]*+"


def _expression(operand: str) -> re.Pattern[str]:
    term = rf"[-+@( ]*+(?>{operand})[)% ]*+"
    return re.compile(rf"{term}(?:(?:[-+*/^&=]|<>|[<>]=?){term})*+")


_SIGNED_NUMBER = re.compile(rf"[-+@] *+{_NUMBER} *+%?")
# A user's name, such as `@joe123`, may have the form of a cell.
_MENTION = re.compile("@[A-Z]?[a-z]{1,3}[0-9]++")
_ARITHMETIC = _expression(_VALUE)
# Words are often joined by `-` or `/`, so an expression with names needs another operator.
_WITH_NAMES, _OPERATOR = _expression(f"{_VALUE}|{_NAME}"), re.compile("[+*^&=<>]")
_CALL_OR_LINK = re.compile(
    rf"""(?<![\w.]) {_NAME} \(
    | [-+@*/^&=<>(] \ *+ (?: [A-Z][A-Z0-9.]++ \ ++ \( | {_NAME} \ ++ \( \ *+ (?: " | {_CELL} ) )
    | [\w'\]] ! {_CELL}
    | ^ [^|]*+ \| .* ! \ *+ [\w'"$]""",
    re.VERBOSE,
)


def is_formula(text: str) -> bool:
    if not _SIGNED.match(text) or _SIGNED_NUMBER.fullmatch(text) or _MENTION.fullmatch(text):
        return False
    text = _IGNORED.sub("", " ".join(unicodedata.normalize("NFKC", text).split())).strip()
    if text[0] == "=" or _SIGNED_NUMBER.fullmatch(text):
        return text[0] == "=" and len(text) > 1
    return bool(
        _ARITHMETIC.fullmatch(text)
        or _CALL_OR_LINK.search(text)
        or (_OPERATOR.search(text, 1) and _WITH_NAMES.fullmatch(text))
    )


def first_bytes(cells: Column) -> Numbers:
    """The first byte of each string. An empty one gives 255, which UTF-8 never holds."""
    offsets, data = arrays.offsets_of(cells), arrays.data_of(cells)
    if not len(data):
        return np.full(len(cells), 255, np.uint8)
    found: Numbers = data.take(offsets[:-1] - offsets[0], mode="clip")
    found[offsets[1:] == offsets[:-1]] = 255
    return found


def formula_flags(cells: Column) -> Numbers:
    """Which strings are formulas. Only those with a suspicious first byte become objects."""
    flags: Numbers = _MAY_BEGIN[first_bytes(cells)]
    if len(rows := np.flatnonzero(flags)):
        flags[rows] = list(map(is_formula, arrays.take(cells, rows).to_pylist()))
    return flags
