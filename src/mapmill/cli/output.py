"""Messages, tables and JSON. Whatever came from a user or a server is escaped here."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from mapmill.spec.failure import printable

if TYPE_CHECKING:
    from mapmill.runner.loop import ProgressListener

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def say(text: str) -> None:
    click.echo(printable(text, one_line=False), err=True)


def show(text: str) -> None:
    with suppress(BrokenPipeError):
        click.echo(printable(text, one_line=False))


def show_json(value: object) -> None:
    import msgspec

    show(json.dumps(msgspec.to_builtins(value)))


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The last column may be as wide as it likes."""
    from rich.cells import cell_len

    lines = [titles, *([printable(cell).replace("\t", "\\t") for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (text + " " * (w - cell_len(text)) for text, w in zip(line, widths, strict=True))
        show("  ".join(padded).rstrip())


def moment(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(time_s))


@contextmanager
def watching() -> "Iterator[ProgressListener | None]":
    from mapmill.client.progress import ProgressDisplay, can_show_progress

    display = ProgressDisplay()
    try:
        yield display if can_show_progress() else None
    finally:
        display.close()
