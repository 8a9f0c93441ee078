"""`mr run`."""

from typing import Any

import click

from mapmill.cli.commands import JobCommand
from mapmill.cli.job_call import JobCall
from mapmill.cli.job_options import image_option, run_options, size_option
from mapmill.spec.formats import PLACES


@click.command(cls=JobCommand, short_help="Run a job on every core of this machine.")
@run_options
@click.option(
    "--workers", type=int, metavar="N", help="Worker processes. Default: one for each core."
)
@size_option("--memory", "memory_bytes", "Limit for the whole run. Default: half of the memory.")
@click.option("--on", type=click.Choice(PLACES), default="local", help="Where to run.")
@image_option
@click.option("--incremental", is_flag=True, help="Map only files that are new or have changed.")
@click.option("--cache", metavar="PLACE", help="Where --incremental keeps map output.")
@size_option("--cache-size", "cache_bytes", "Its limit. Default: 10GB.")
def run(**given: Any) -> None:
    """Run JOB (a .py file, folder, zip or wheel) on each INPUT (a file, folder, glob, s3:// or -).

    Without -o, results go to standard output.
    """
    JobCall(**given).run()
