"""The commands that run a job's tasks: `mr run`, `mr coordinator` and `mr worker`."""

import secrets
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import click

from mapmill.cli.job_options import JobCall, JobCommand, image_option, run_options, size_option
from mapmill.cli.output import say
from mapmill.spec.addresses import TOKEN_VARIABLE, address, is_loopback, read_token
from mapmill.spec.errors import JobFailed, UsageError, needing
from mapmill.spec.formats import MAX_WORKERS, PLACES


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
@size_option("--cache-size", "cache_bytes", "The cache's limit. Default: 10GB.")
def run(**given: Any) -> None:
    """Run JOB (a .py file, folder, zip or wheel) on each INPUT (a file, folder, glob, s3:// or -).

    Without -o, results go to standard output.
    """
    JobCall(**given).run()


@click.command(cls=JobCommand, short_help="Run a job on workers that ask for its tasks.")
@run_options
@click.option(
    "--listen", default="127.0.0.1:8471", metavar="HOST:PORT", help="Default: 127.0.0.1:8471."
)
@click.option("--tls-cert", metavar="PEM", help="Serve HTTPS with this certificate.")
@click.option("--tls-key", metavar="PEM", help="Its private key, unless that is in the same file.")
@click.option(
    "--workers", type=int, metavar="N", help="Slots to plan for. Default: those that have joined."
)
@size_option("--memory", "memory_bytes", "Limit for each `mr worker` that sets none.")
def coordinator(listen: str, tls_cert: str | None, tls_key: str | None, **given: Any) -> None:
    """Run JOB on each INPUT with workers that `mr worker` starts, on any machine."""
    with needing("server", "mr coordinator"):
        from mapmill.cluster.http import Listener
        from mapmill.executors.remote import Coordinator, Token

    call, (host, port), given_token = JobCall(**given), address(listen, "--listen"), read_token()
    if call.options.output is None:
        raise UsageError("mr coordinator needs an output: pass -o OUT")
    listener = Listener(host, port, tls_cert, tls_key)
    token = Token(given_token or secrets.token_urlsafe(24), not given_token)

    def announce() -> None:
        shown = f"{TOKEN_VARIABLE}={token.text} " if token.is_new else ""
        say(f"Listening on {listener.url}. Start workers with:\n  {shown}mr worker {listener.url}")
        say(f"Watch the job at {listener.url}{executor.page_path}")
        if not tls_cert and not is_loopback(host):
            say("Without --tls-cert, the token, code and data cross the network unencrypted.")

    options = call.options
    executor = Coordinator(listener, token, options.workers, options.memory_bytes, announce)
    # After Ctrl-C workers are told nothing, so they wait for a coordinator that resumes.
    try:
        call.run(executor)
    except (JobFailed, UsageError) as error:
        tell_workers = partial(executor.conclude, "failed", str(error).partition("\n")[0])
        click.get_current_context().obj.append(tell_workers)
        raise
    executor.conclude("published")


@click.command(short_help="Work for a coordinator until its job is done.")
@click.argument("url")
@click.option(
    "--workers",
    type=click.IntRange(1, MAX_WORKERS),
    metavar="N",
    help="Tasks at once. Default: one for each core.",
)
@size_option("--memory", "memory_bytes", "Limit for this worker. Default: half of the memory.")
@click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    metavar="PEM",
    help="Trust these certificates instead of the system's.",
)
@click.option(
    "--wait",
    "patience_s",
    type=click.FloatRange(0),
    default=3600,
    metavar="SECONDS",
    help="Give up on a silent coordinator after this long. Default: 3600.",
)
def worker(
    url: str, workers: int | None, memory_bytes: int | None, ca_file: str | None, patience_s: float
) -> None:
    """Run the tasks of the coordinator or server at URL. Its token must be in MAPMILL_TOKEN."""
    import ssl

    from mapmill.spec.job import Access
    from mapmill.worker.agent import WorkerAgent
    from mapmill.worker.client import CoordinatorClient

    url = url.rstrip("/") if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise UsageError(f"{url} is not a coordinator's URL, such as http://HOST:8471")
    try:
        if ca_file:
            ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise UsageError(f"--ca-file {ca_file} holds no PEM certificate") from None
    if not (token := read_token()):
        raise UsageError(f"set {TOKEN_VARIABLE} to the token that the coordinator has or shows")
    client = CoordinatorClient(Access(url, ca_file), token, patience_s, say)
    published = WorkerAgent(client, workers, memory_bytes, say).work() == "published"
    say("The output is published." if published else "The server has no more work for this worker.")
