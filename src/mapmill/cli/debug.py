"""The commands for developing a job: `mr check`, `mr debug` and `mr cache`."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from mapmill.cli.job_options import JobCall, JobCommand, reading_options
from mapmill.cli.output import format_time, json_option, say, show, show_json
from mapmill.spec.addresses import id_in
from mapmill.spec.errors import JobFailed, TaskError
from mapmill.spec.failure import Failure, printable
from mapmill.spec.units import format_seconds, format_size, plural

if TYPE_CHECKING:
    from mapmill.client.check import CheckResult


def _lines(checked: "CheckResult") -> Iterator[str]:
    for finding in checked.findings:
        yield f"Finding: {finding.message}"
        for title, lines in [("the smallest example found", finding.records), *finding.outputs]:
            yield f"  {title}:"
            yield from (f"    {line}" for line in lines or ["(nothing that the other lacks)"])
        yield from finding.traceback.splitlines()
    if not checked.findings:
        yield f"Nothing found in {plural(checked.records, 'record')}."
    if checked.pairs:
        yield "Some output pairs:"
        yield from (f"  {pair}" for pair in checked.pairs)
    if checked.shuffle_bytes is not None and checked.seconds is not None:
        yield (
            f"A full run would shuffle up to about {format_size(checked.shuffle_bytes)}, "
            f"and work for about {format_seconds(checked.seconds)} on this machine."
        )


@click.command(cls=JobCommand, short_help="Look for bugs in a job, on a sample of its input.")
@reading_options
def check(**given: Any) -> None:
    """Run JOB on a sample of each INPUT in several ways that must give one answer."""
    from mapmill.client import check as checking

    call = JobCall(output=None, **given)
    with redirect_stdout(sys.stderr):
        checked = checking.check(call.code, call.inputs, call.options)
    if call.as_json:
        show_json(checked)
    else:
        show("\n".join(map(printable, _lines(checked))))
    if checked.findings:
        raise JobFailed(Failure(f"the check has {plural(len(checked.findings), 'finding')}"))


@click.command(short_help="Stop in the debugger where a job failed.")
@click.argument("out", required=False, type=click.Path(readable=False))
def debug(out: str | None) -> None:
    """Call the job's code with the record or key at which it failed, and stop at the exception.

    OUT is the failed run's output, or the ID of a job on the server. Default: the last failure.
    """
    from mapmill.client.debug import fetch_from_server, replay
    from mapmill.driver.failure_snapshots import find_failure, has_failure

    id = None if out is None or has_failure(out) else id_in(out, "job:", "")
    with tempfile.TemporaryDirectory(prefix="mapmill-") as scratch:
        try:
            failed = replay(*fetch_from_server(id, scratch) if id else find_failure(out), scratch)
        except TaskError as error:
            raise JobFailed(error.failure) from None
    if failed:
        raise JobFailed(Failure("the call still fails"))
    say("It does not fail now: the code is fixed, or the failure needs earlier records.")


@click.command(short_help="Show or clear the cache of --incremental.")
@click.argument("place", required=False, type=click.Path(readable=False))
@click.option("--clear", is_flag=True, help="Empty the cache.")
@json_option
def cache(place: str | None, clear: bool, as_json: bool) -> None:
    """Show the cache at PLACE, a folder or on s3://. Without PLACE, the one for local outputs."""
    from mapmill.driver.incremental import MapOutputCache, default_cache
    from mapmill.storage.local import cache_folder, remove
    from mapmill.storage.routing import RoutingStore

    found = MapOutputCache(place or default_cache(None), RoutingStore())
    if clear:
        found.trim(0)
        if not place:
            remove(str(cache_folder("failures")))
    entries = found.entries()
    size = sum(entry.size for entry in entries)
    if as_json:
        show_json({"place": os.path.dirname(found.folder), "tasks": len(entries), "bytes": size})
        return
    used = f", last used {format_time(entries[0].used_s)}" if entries else ""
    show(f"{found.folder}: {format_size(size)} from {plural(len(entries), 'map task')}{used}")
