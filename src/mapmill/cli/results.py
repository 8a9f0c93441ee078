"""`mr results`, which charts or lists an output's pairs, and downloads a server job's."""

import heapq
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from math import isfinite
from typing import Any

import click

from mapmill.cli.output import json_option, show
from mapmill.client.progress import ProgressDisplay
from mapmill.spec import failure
from mapmill.spec.addresses import id_in
from mapmill.spec.errors import BadValue, UsageError
from mapmill.spec.failure import printable, shorten
from mapmill.spec.formats import LINE_FORMATS, extension_of, output_kind, untrusted_pairs

_LABEL_CELLS = 32


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and isfinite(value))


def _label(value: Any, width: int) -> str:
    text = printable(shorten(value if isinstance(value, str) else failure.show(value), width))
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


def _top_pairs(pairs: Iterable[tuple[Any, Any]], top: int) -> tuple[list[tuple[Any, Any]], bool]:
    """Return (the largest pairs, True) if most values are numbers, else (the first, False)."""
    rest = iter(pairs)
    first = list(islice(rest, top))
    if 2 * sum(_is_number(value) for _, value in first) <= len(first):
        return first, False
    numeric = (pair for pair in chain(first, rest) if _is_number(pair[1]))
    return heapq.nlargest(top, numeric, key=lambda pair: pair[1]), True


def _listing(pairs: list[tuple[Any, Any]], width: int) -> list[str]:
    lines = [
        ("" if key is None else f"{_label(key, _LABEL_CELLS)}  ") + _label(value, width)
        for key, value in pairs
    ]
    return [_label(line, width) for line in lines] or ["(no pairs)"]


def _jsonable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, dict):
        return {str(name): _jsonable(item) for name, item in value.items()}
    return value if _is_number(value) or isinstance(value, str | bool | None) else str(value)


def _download(id: str, output: str | None, overwrite: bool, scratch: str) -> str:
    from mapmill.client.remote import download_results, summary_of
    from mapmill.client.server import Client
    from mapmill.driver.options import Options

    client = Client()
    summary_of(job := client.job(id))
    how = next(client.results(id))
    output = output or f"{scratch}/out"
    format, packed = output_kind(output)
    inside = None if how.output_format == "parquet" else how.compression
    if format and (format, packed) != (how.output_format.replace("mr-out", "text"), inside):
        ending = extension_of(how.output_format.replace("mr-out", "text"), how.compression)
        raise UsageError(f"these results are {ending} files: -o must end in that, or be a folder")
    options = Options(
        output, output_format=how.output_format, compression=how.compression, overwrite=overwrite
    )
    if options.single and not job.single and how.output_format not in LINE_FORMATS:
        raise UsageError(f"these results are {how.output_format} parts: -o must name a folder")
    with closing(ProgressDisplay()) as watch:
        download_results(client, job, options, watch)
    return output


@click.command(short_help="Chart the largest pairs of an output.")
@click.argument("out", type=click.Path(readable=False))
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
@click.option("-o", "--output", metavar="OUT", help="Save a server job's results here.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output.")
@json_option
def results(
    out: str, top: int, input_format: str | None, output: str | None, overwrite: bool, as_json: bool
) -> None:
    """Chart the largest values of OUT, or list its first pairs if they are not numbers.

    OUT is an output, or the ID of a job on the server.
    """
    from mapmill.client.output_reader import OutputReader

    id = None if os.path.exists(out) else id_in(out, "job:", "")
    if output and not id:
        raise UsageError(f"-o is for the results of a server's job, and {out} is not a job's ID")
    with tempfile.TemporaryDirectory(prefix="mapmill-") as scratch:
        stored = OutputReader.at(_download(id, output, overwrite, scratch) if id else out)
        trusted = stored.format != "pairs" or input_format
        if not trusted and not output:
            raise untrusted_pairs(out)
        try:
            pairs, numeric = _top_pairs(stored.pairs(), top) if trusted else ([], False)
        except BadValue as error:
            raise UsageError(
                f"{error}: read a job's own classes with mr.run(...).pairs()"
            ) from None
    if as_json:
        show(json.dumps({"output": output or (None if id else out), "pairs": _jsonable(pairs)}))
    elif trusted:
        width = shutil.get_terminal_size().columns
        # Beside other keys, None is a real key and does not mark a bare record.
        if stored.null_keys or any(key is not None for key, _ in pairs):
            pairs = [("null" if key is None else key, value) for key, value in pairs]
        show("\n".join(_chart(pairs, width) if numeric else _listing(pairs, width)))
