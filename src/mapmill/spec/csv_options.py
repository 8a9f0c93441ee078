"""The settings of `--csv`, which say how CSV and TSV inputs are written.

They travel as text, as they are typed, so the command line, Python and the API share one check.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass

from mapmill.spec.errors import UsageError
from mapmill.spec.failure import SURROGATE

_NAMES = ("separator", "quote", "escape", "columns", "skip")
_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class CsvOptions:
    """None leaves a setting to the file. An empty quote or escape means that there is none."""

    separator: str | None = None
    quote: str | None = None
    escape: str = ""
    columns: tuple[str, ...] | None = None
    skip: int | None = None

    @staticmethod
    def parse(given: Mapping[str, str]) -> "CsvOptions":
        for name in given:
            if name not in _NAMES:
                raise UsageError(f"--csv sets {', '.join(_NAMES)}, not {name!r}")
        separator, quote, escape = (_character(name, given.get(name)) for name in _NAMES[:3])
        in_effect = '"' if quote is None else quote
        if separator in (in_effect, escape or ""):
            raise UsageError("--csv separator= must differ from the quote and the escape")
        return CsvOptions(
            separator,
            quote,
            # A doubled quote is always understood.
            escape if escape and escape != in_effect else "",
            _columns(given["columns"]) if "columns" in given else None,
            _line_count(given["skip"]) if "skip" in given else None,
        )


def _character(name: str, text: str | None) -> str | None:
    if text is None:
        return None
    if name == "separator":
        text = _SPELLINGS.get(text.lower(), text)
    elif text.lower() == "none":
        return ""
    unfit = "\r\n\0" if name == "separator" else "\r\n\0 \t"
    if len(text) != 1 or text in unfit or SURROGATE.match(text):
        word = "tab" if name == "separator" else "none"
        raise UsageError(f"--csv {name}= takes one character or {word!r}, not {text!r}")
    return text


def _columns(text: str) -> tuple[str, ...]:
    import csv

    try:
        names = next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:
        names = []
    if not names or not all(names) or len(set(names)) < len(names):
        raise UsageError(f"--csv columns= takes different names with commas between, not {text!r}")
    return tuple(names)


def _line_count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise UsageError(f"--csv skip= takes a number of lines, not {text!r}")
    return int(text)


def _as_text(name: str, value: object) -> str:
    if name != "columns" or not isinstance(value, list | tuple):
        return str(value)
    import csv

    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="").writerow(value)
    return line.getvalue()


def checked_csv(given: object) -> dict[str, str]:
    """The settings as text. From Python, `columns` may be a list and `quote` may be None."""
    if not isinstance(given, Mapping | None):
        raise UsageError(f"csv takes a dict such as {{'separator': ';'}}, not {given!r}")
    texts = {
        name: _as_text(name, value)
        for name, value in (given or {}).items()
        if value is not None or name not in ("separator", "columns", "skip")
    }
    CsvOptions.parse(texts)
    return texts
