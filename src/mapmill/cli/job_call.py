"""The run that a command's arguments ask for."""

import os
import shlex
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from mapmill.cli import commands, summary
from mapmill.cli.output import watching
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.summary import Summary

if TYPE_CHECKING:
    from mapmill.executors.coordinator import Coordinator

_STREAMING = ("mapper", "combiner", "reducer", "key_fields", "partition_fields")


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
        from mapmill.runner.job_files import job_at, name_files
        from mapmill.runner.options import Options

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
                self.code, self.inputs, self.options, watch, _resume_command, coordinator, last=True
            )[0]
