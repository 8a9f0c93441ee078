"""`mr results`."""

import heapq
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from math import isfinite
from typing import Any

import click

from mapmill.spec.formats import untrusted_pairs

_LABEL_CELLS = 32


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and isfinite(value))


def _label(value: Any, width: int) -> str:
    from mapmill.spec.failure import printable, shorten, show

    text = printable(shorten(value if isinstance(value, str) else show(value), width))
    return shorten(text.replace("\t", " "), width)


def _chart(pairs: list[tuple[Any, Any]], width: int) -> Iterator[str]:
    from rich.cells import cell_len

    labels = [_label("" if key is None else key, _LABEL_CELLS) for key, _ in pairs]
    numbers = [f"{value:,}" if type(value) is int else f"{value:,.6g}" for _, value in pairs]
    label_width, number_width = max(map(cell_len, labels)), max(map(len, numbers))
    room = max(width - label_width - number_width - 4, 10)
    largest = max(value for _, value in pairs)
    for label, number, (_, value) in zip(labels, numbers, pairs, strict=True):
        bar = "█" * max(round(value / largest * room), 1) if value > 0 else ""
        padding = " " * (label_width - cell_len(label))
        yield f"{label}{padding}  {number:>{number_width}}  {bar}".rstrip()


def _lines(pairs: Iterable[tuple[Any, Any]], top: int, width: int) -> Iterable[str]:
    rest = iter(pairs)
    first = list(islice(rest, top))
    if 2 * sum(_is_number(value) for _, value in first) > len(first):
        numeric = (pair for pair in chain(first, rest) if _is_number(pair[1]))
        return _chart(heapq.nlargest(top, numeric, key=lambda pair: pair[1]), width)
    lines = [
        ("" if key is None else f"{_label(key, _LABEL_CELLS)}  ") + _label(value, width)
        for key, value in first
    ]
    return [_label(line, width) for line in lines] or ["(no pairs)"]


@click.command(short_help="Chart the largest pairs of an output.")
@click.argument("out")
@click.option(
    "-n",
    "--top",
    type=click.IntRange(1, 10**6),
    default=20,
    metavar="N",
    help="How many pairs. Default: 20.",
)
@click.option(
    "--input-format", type=click.Choice(["pairs"]), help="Trust the pickles of a pairs output."
)
def results(out: str, top: int, input_format: str | None) -> None:
    """Chart the largest values of OUT, or list its first pairs if they are not numbers."""
    from mapmill.client.stored import Stored

    stored = Stored.at(out)
    if stored.format == "pairs" and not input_format:
        raise untrusted_pairs(out)
    with suppress(BrokenPipeError):
        click.echo("\n".join(_lines(stored.pairs(), top, shutil.get_terminal_size().columns)))
