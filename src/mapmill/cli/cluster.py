"""`mr coordinator` and `mr worker`."""

import ipaddress
import os
import re
import secrets
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import click

from mapmill.cli.job_options import JobCall, job_options, size_option
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.formats import MAX_WORKERS

_TOKEN_VARIABLE = "MAPMILL_TOKEN"


def _say(text: str) -> None:
    click.echo(text, err=True)


def _token() -> str | None:
    token = os.environ.get(_TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(f"{_TOKEN_VARIABLE} may hold only printable ASCII, with no spaces")
    return token or None


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):(\d{1,5})", text)
    if not found or int(found[3]) > 65535:
        raise UsageError(f"--listen takes HOST:PORT, not {text!r}")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@click.command(short_help="Run a job on workers that ask for its tasks.")
@job_options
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
    from mapmill.executors.pull import Listener, PullExecutor

    call, (host, port), token = JobCall(**given), _address(listen), _token()
    if call.options.output is None:
        raise UsageError("mr coordinator needs an output: pass -o OUT")
    if tls_key and not tls_cert:
        raise UsageError("--tls-key needs --tls-cert")
    listener = Listener(
        host, port, token or secrets.token_urlsafe(24), not token, tls_cert, tls_key
    )

    def announce(url: str) -> None:
        shown = "" if token else f"{_TOKEN_VARIABLE}={listener.token} "
        _say(f"Listening on {url}. Start workers with:\n  {shown}mr worker {url}")
        if not tls_cert and not _is_loopback(host):
            _say("Without --tls-cert, the token, code and data cross the network unencrypted.")

    executor = PullExecutor(listener, call.options.workers, call.options.memory_bytes, announce)
    # After Ctrl-C there is no verdict: workers wait for a coordinator that resumes.
    try:
        call.run_on(executor)
    except (JobFailed, UsageError) as error:
        verdict = partial(executor.conclude, "failed", str(error).partition("\n")[0])
        click.get_current_context().obj.append(verdict)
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
    """Run the tasks of the coordinator at URL. Its token must be in MAPMILL_TOKEN."""
    import ssl

    from mapmill.spec.job import Access
    from mapmill.supervisor.link import Link
    from mapmill.supervisor.puller import Puller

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
    if not (token := _token()):
        raise UsageError(f"set {_TOKEN_VARIABLE} to the token that the coordinator has or shows")
    Puller(Link(Access(url, ca_file), token, patience_s, _say), workers, memory_bytes, _say).work()
    _say("The output is published.")
