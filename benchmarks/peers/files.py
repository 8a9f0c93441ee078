"""Read the input folder and write pairs in Mapmill's text format."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Pair = tuple[Any, Any]

_compact_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def input_files(folder: Path) -> list[Path]:
    return sorted(folder.iterdir())


def only_part(output: Path) -> Path:
    """Make the output folder, and name the file for a peer that writes just one."""
    output.mkdir()
    return output / "part-00000.txt"


def format_pair(pair: Pair) -> str:
    # Formatting gives the same text as JSON for numbers, in a fraction of the time.
    key, value = pair
    return f"{key}\t{_compact_json(value) if type(value) is list else value}"


def write_pairs(pairs: Iterable[Pair], output: Path) -> None:
    with only_part(output).open("w", encoding="utf-8") as part:
        part.writelines(f"{format_pair(pair)}\n" for pair in pairs)


def summed(pairs: Iterable[Pair]) -> dict[Any, Any]:
    totals: dict[Any, Any] = defaultdict(int)
    for key, value in pairs:
        totals[key] += value
    return totals
