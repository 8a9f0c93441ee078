"""`mr run`."""

import sys
from contextlib import suppress
from typing import Any

import click

from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.formats import INPUT_FORMATS, OUTPUT_COMPRESSIONS, OUTPUT_EXTENSIONS
from mapmill.spec.units import parse_size


def _size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    return None if text is None else parse_size(text, option.opts[0])


def _params(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, str]:
    for text in given:
        if text.find("=") < 1:
            raise UsageError(f"--param takes NAME=VALUE, not {text!r}")
    return {name: value for name, _, value in (text.partition("=") for text in given)}


@click.command(short_help="Run a job on every core of this machine.")
@click.argument("job")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    help="A folder, or one file such as out.csv. Default: standard output.",
)
@click.option(
    "-r", "--reducers", type=int, metavar="N", help="Reduce tasks. Default: by input size."
)
@click.option(
    "--workers", type=int, metavar="N", help="Worker processes. Default: one for each core."
)
@click.option(
    "--memory",
    "memory_bytes",
    metavar="SIZE",
    callback=_size,
    help="Limit for the whole run. Default: half of the memory.",
)
@click.option("--on", type=click.Choice(["local"]), default="local", help="Where to run.")
@click.option("--input-format", type=click.Choice(INPUT_FORMATS), help="Default: by extension.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="Of text inputs. Default: utf-8.")
@click.option(
    "--encoding-errors",
    type=click.Choice(["strict", "replace"]),
    default="strict",
    help="Fail on undecodable bytes (default), or replace them.",
)
@click.option(
    "--output-format",
    type=click.Choice(list(OUTPUT_EXTENSIONS)),
    help="Default: by OUT's extension, or text.",
)
@click.option(
    "--compress", "compression", type=click.Choice(OUTPUT_COMPRESSIONS), help="Compress the output."
)
@click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_params,
    help="Text for mr.param(NAME). Repeatable.",
)
@click.option(
    "--file", "files", multiple=True, metavar="PATH", help="A file for mr.file(name). Repeatable."
)
@click.option(
    "--skip-bad-records",
    type=int,
    default=0,
    metavar="N",
    help="Skip and list up to N records that cannot be read or mapped.",
)
@click.option(
    "--split-size",
    "split_bytes",
    metavar="SIZE",
    callback=_size,
    help="Input for one map task. Default: by input size.",
)
@click.option(
    "--max-attempts",
    type=int,
    metavar="N",
    help="Tries for a task. Default: 3 if it raises, 10 if its worker dies.",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing output.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def run(
    job: str,
    inputs: tuple[str, ...],
    output: str | None,
    files: list[str],
    as_json: bool,
    **given: Any,
) -> None:
    """Run JOB (a .py file, folder, zip or wheel) on each INPUT (a file, folder, glob or -)."""
    from mapmill.cli import summary
    from mapmill.client.progress import ProgressDisplay, can_show_progress
    from mapmill.executors.local import LocalExecutor
    from mapmill.runner import run as runner
    from mapmill.runner.options import Options, name_files

    options = Options(None if output == "-" else output, files=name_files(files), **given)
    binary = options.compression or options.format in ("parquet", "pairs")
    if options.output is None and binary and sys.stdout.isatty():
        raise UsageError("this output is not text: name a file with -o, or redirect it")
    code = runner.job_at(job)
    display = ProgressDisplay() if can_show_progress() else None
    json_to_stderr = options.output is None
    # Whoever reads our output, such as `head`, may have had enough.
    with suppress(BrokenPipeError):
        try:
            executor = LocalExecutor(options.workers, options.memory_bytes)
            done, _ = runner.run(code, inputs, options, executor, display)
        except JobFailed as error:
            if as_json:
                click.echo(summary.failure_json(error.failure), err=json_to_stderr)
            raise
        if as_json:
            click.echo(summary.as_json(done), err=json_to_stderr)
        else:
            click.echo(summary.as_text(done), err=True)
