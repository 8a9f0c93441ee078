"""The arguments that every command which runs a job takes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import click

from mapmill.cli import commands
from mapmill.cli.output import json_option
from mapmill.spec.errors import UsageError
from mapmill.spec.formats import INPUT_FORMATS, OUTPUT_COMPRESSIONS, OUTPUT_EXTENSIONS
from mapmill.spec.units import parse_size

Command = Callable[..., Any]


def size_option(flag: str, name: str, help: str, **more: Any) -> Callable[[Command], Command]:
    def parse(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
        return None if text is None else parse_size(text, flag)

    return click.option(flag, name, metavar="SIZE", callback=parse, help=help, **more)


def _settings(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, str]:
    for text in given:
        if text.find("=") < 1:
            raise UsageError(f"{option.opts[0]} takes NAME=VALUE, not {text!r}")
    return {name: value for name, _, value in (text.partition("=") for text in given)}


_READING = (
    click.argument("job", type=click.Path(readable=False)),
    click.argument("inputs", metavar="INPUT...", nargs=-1, type=click.Path(readable=False)),
    click.option(
        "-r", "--reducers", type=int, metavar="N", help="Reduce tasks. Default: by input size."
    ),
    click.option("--input-format", type=click.Choice(INPUT_FORMATS), help="Default: by extension."),
    click.option(
        "--encoding", default="utf-8", metavar="NAME", help="Of text inputs. Default: utf-8."
    ),
    click.option(
        "--encoding-errors",
        type=click.Choice(["strict", "replace"]),
        default="strict",
        help="Fail on undecodable bytes (default), or replace them.",
    ),
    click.option(
        "--csv",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_settings,
        help="Of CSV and TSV inputs: separator, quote, escape, columns or skip. Repeatable.",
    ),
    click.option(
        "--param",
        "params",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_settings,
        help="Text for mr.param(NAME). Repeatable.",
    ),
    click.option(
        "--file",
        "files",
        multiple=True,
        metavar="PATH",
        help="A file for mr.file(name). Repeatable.",
    ),
    click.option(
        "--skip-bad-records",
        type=int,
        default=0,
        metavar="N",
        help="Skip and list up to N records that cannot be read or mapped.",
    ),
    *commands.PARAMETERS,
    json_option,
)
_RUNNING = (
    click.option(
        "--output-format",
        type=click.Choice(list(OUTPUT_EXTENSIONS)),
        help="Default: by OUT's extension, or text.",
    ),
    click.option(
        "--compress",
        "compression",
        type=click.Choice(OUTPUT_COMPRESSIONS),
        help="Compress the output.",
    ),
    click.option(
        "--exact-csv", is_flag=True, help="Put no apostrophe before formulas in CSV and TSV output."
    ),
    size_option("--split-size", "split_bytes", "Input for one map task. Default: by input size."),
    click.option(
        "--max-attempts",
        type=int,
        metavar="N",
        help="Tries for a task. Default: 3 if it raises, 10 if its worker dies.",
    ),
    click.option(
        "--task-timeout",
        "task_timeout_s",
        type=float,
        metavar="SECONDS",
        help="Fail an attempt that runs longer. Default: never.",
    ),
)
_OUTPUT = (
    click.option(
        "-o",
        "--output",
        metavar="OUT",
        help="A folder, one file such as out.csv, or either on s3://.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace an existing output."),
    click.option("--resume", is_flag=True, help="Go on with an unfinished run to this output."),
    click.option(
        "--keep", metavar="STEP", help="With --resume and changed code: keep its map output."
    ),
    click.option("--report", metavar="FILE", help="Write the job's page as one HTML file."),
)


def with_all(parameters: Sequence[Callable[[Command], Command]]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda inner, each: each(inner), reversed(parameters), command)


image_option = click.option(
    "--image", metavar="IMAGE", help="For a server's pods, if it allows it."
)
reading_options = with_all(_READING)
job_options = with_all([*_READING, *_RUNNING])
run_options = with_all([*_OUTPUT, *_READING, *_RUNNING])
