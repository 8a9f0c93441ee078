"""`mr run`."""

from typing import Any

import click

from mapmill.cli.job_options import JobCall, job_options, size_option


@click.command(short_help="Run a job on every core of this machine.")
@job_options
@click.option(
    "--workers", type=int, metavar="N", help="Worker processes. Default: one for each core."
)
@size_option("--memory", "memory_bytes", "Limit for the whole run. Default: half of the memory.")
@click.option("--on", type=click.Choice(["local"]), default="local", help="Where to run.")
def run(**given: Any) -> None:
    """Run JOB (a .py file, folder, zip or wheel) on each INPUT (a file, folder, glob, s3:// or -).

    Without -o, results go to standard output.
    """
    from mapmill.executors.local import LocalExecutor

    call = JobCall(**given)
    call.run_on(LocalExecutor(call.options, call.inputs))
