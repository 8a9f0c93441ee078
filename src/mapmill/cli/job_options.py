"""The arguments that every command which runs a job takes, and the run that they ask for."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from mapmill.cli import commands, summary
from mapmill.cli.output import json_option, watching
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.formats import INPUT_FORMATS, OUTPUT_COMPRESSIONS, OUTPUT_EXTENSIONS
from mapmill.spec.summary import Summary
from mapmill.spec.units import parse_size

if TYPE_CHECKING:
    from mapmill.executors.coordinator import Coordinator

Command = Callable[..., Any]
_STREAMING = ("mapper", "combiner", "reducer", "key_fields", "partition_fields")


def size_option(flag: str, name: str, help: str, **more: Any) -> Callable[[Command], Command]:
    def parse(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
        return None if text is None else parse_size(text, flag)

    return click.option(flag, name, metavar="SIZE", callback=parse, help=help, **more)


def _params(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, str]:
    for text in given:
        if text.find("=") < 1:
            raise UsageError(f"--param takes NAME=VALUE, not {text!r}")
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
        "--param",
        "params",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_params,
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


def _resume_command(step: str | None) -> str:
    arguments, rest = sys.argv[1:], []
    if "--" in arguments:
        arguments, rest = arguments[: arguments.index("--")], arguments[arguments.index("--") :]
    own = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if "--keep" not in (before, word.partition("=")[0]) and word != "--resume"
    ]
    return shlex.join(["mr", *own, "--resume", *(["--keep", step] if step else []), *rest])


class JobCall:
    def __init__(
        self,
        job: str,
        inputs: tuple[str, ...],
        output: str | None,
        files: list[str],
        as_json: bool,
        **given: Any,
    ) -> None:
        from mapmill.runner.options import Options, job_at, name_files

        scripts: dict[str, str] = {}
        streaming = {name: given.pop(name) for name in _STREAMING}
        if code := commands.streaming_job(scripts, **streaming):
            inputs = (job, *inputs)
        if not inputs:
            raise UsageError("Missing argument 'INPUT...'.")
        named = scripts | name_files(files)
        given |= {
            "scripts": frozenset(scripts),
            "arguments": commands.job_arguments(named),
            "files": named,
        }
        self.options = Options(None if output == "-" else output, **given)
        binary = self.options.compression or self.options.format in ("parquet", "pairs")
        if self.options.output is None and binary and os.isatty(1):
            raise UsageError("this output is not text: name a file with -o, or redirect it")
        self.code, self.inputs, self.as_json = code or job_at(job), inputs, as_json

    def run(self, coordinator: "Coordinator | None" = None) -> None:
        """Without a coordinator, where --on says."""
        # Whoever reads our output, such as `head`, may have had enough.
        with suppress(BrokenPipeError):
            to_errors = self.options.output is None
            try:
                done = self._summary(coordinator)
            except JobFailed as error:
                if self.as_json:
                    click.echo(summary.failure_json(error.failure), err=to_errors)
                raise
            if self.as_json:
                click.echo(summary.as_json(done), err=to_errors)
            else:
                click.echo(summary.as_text(done), err=True)

    def _summary(self, coordinator: "Coordinator | None") -> Summary:
        from mapmill.client.places import run_where_asked

        with watching() as watch:
            return run_where_asked(
                self.code, self.inputs, self.options, watch, _resume_command, coordinator
            )[0]
