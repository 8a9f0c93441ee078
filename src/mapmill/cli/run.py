"""The commands that run jobs: `mr run`, `mr coordinator`, `mr worker` and `mr server`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from mapmill.cli.job_options import (
    Command,
    JobCall,
    JobCommand,
    image_option,
    run_options,
    size_option,
)
from mapmill.cli.output import say
from mapmill.spec.addresses import DEFAULT_SERVER, TOKEN_VARIABLE, address, is_loopback, read_token
from mapmill.spec.errors import JobFailed, UsageError, needing
from mapmill.spec.formats import MAX_WORKERS, PLACES

if TYPE_CHECKING:
    from mapmill.server.settings import PodSettings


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
    """Run JOB (a .py file, folder, zip or wheel) on each INPUT (a file, folder, glob, URL or -).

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
        from mapmill.executors.remote import Coordinator

    call, (host, port), token = JobCall(**given), address(listen, "--listen"), read_token()
    if call.options.output is None:
        raise UsageError("mr coordinator needs an output: pass -o OUT")
    listener = Listener(host, port, tls_cert, tls_key)

    def announce() -> None:
        shown = "" if token else f"{TOKEN_VARIABLE}={executor.token} "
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


def _variable(flag: str) -> str:
    return f"MAPMILL{flag[1:].upper().replace('-', '_')}"


def _setting(
    flag: str, metavar: str | None, help: str, **more: Any
) -> Callable[[Command], Command]:
    more["show_default"] = bool(more.get("default"))
    return click.option(flag, metavar=metavar, help=help, envvar=_variable(flag), **more)


def _size(flag: str, name: str, help: str, **more: Any) -> Callable[[Command], Command]:
    return size_option(flag, name, help, envvar=_variable(flag), **more)


def _pods(given: dict[str, Any]) -> "PodSettings":
    from mapmill.server.settings import PodSettings

    with needing("kubernetes", "--pod-image"):
        import yaml
    try:
        path = given["pod_template"]
        template = yaml.safe_load(Path(path).read_bytes()) if path else None
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read --pod-template: {error}") from None
    if not isinstance(template, dict | None):
        raise UsageError("--pod-template must hold a mapping, as a pod's spec does")
    return PodSettings(
        image=given["pod_image"],
        namespace=given["pod_namespace"],
        worker_url=given["worker_url"],
        per_task=given["pod_per_task"],
        max_pods=given["max_pods"],
        cpu=given["pod_cpu"],
        memory_bytes=given["pod_memory"],
        scratch_bytes=given["pod_scratch"],
        wait_s=given["pod_wait"],
        template=template or {},
    )


@click.command(short_help="Run a server that keeps files and runs jobs.")
@_setting("--listen", "HOST:PORT", "The address for clients.", default=DEFAULT_SERVER)
@_setting("--data", "DIR", "For the database, files and token. Default: in your data folder.")
@_setting("--database-url", "URL", "PostgreSQL instead of SQLite.")
@_setting("--storage", "S3_URL", "A folder on S3 instead of the data folder.")
@_setting("--public-url", "URL", "How clients reach the server, if through a proxy.")
@_setting("--tls-cert", "PEM", "Serve HTTPS with this certificate.")
@_setting("--tls-key", "PEM", "Its private key, unless that is in the same file.")
@_setting("--oidc-issuer", "URL", "Let this provider's users in, instead of one with a token.")
@_setting("--oidc-audience", "NAME", "The audience that tokens need.", default="mapmill")
@_setting("--oidc-client-id", "NAME", "The client that `mr login` uses.", default="mapmill-cli")
@_setting("--oidc-console-id", "NAME", "The console's client.", default="mapmill-console")
@_setting("--oidc-scope", "WORDS", "The scope that a login asks for.", default="openid profile")
@_setting("--oidc-roles-claim", "PATH", "The claim with roles.", default="realm_access.roles")
@_setting("--oidc-admin-role", "NAME", "The role of admins.", default="mapmill-admin")
@_setting("--trust-users", None, "Let several users' jobs share workers.", is_flag=True)
@_setting(
    "--workers",
    "N",
    "Tasks at once on this machine. Default: one for each core.",
    type=click.IntRange(0, MAX_WORKERS),
)
@_size("--memory", "memory_bytes", "Limit for those workers. Default: half of the memory.")
@_setting("--worker-listen", "HOST:PORT", "The address for workers on other machines.")
@_setting("--max-running-jobs", "N", "For each user.", default=4, type=click.IntRange(1))
@_size("--max-stored", "stored_bytes", "For each user. Default: 100GB.", default="100GB")
@_setting("--max-requests", "N", "Per user per second.", default=200, type=click.IntRange(1))
@_setting("--storage-public-url", "URL", "The S3 endpoint for clients, if it is not the server's.")
@_setting("--pod-image", "IMAGE", "Run workers as Kubernetes Jobs, from this image.")
@_setting("--pod-namespace", "NAME", "Where pods run. Default: the server's own namespace.")
@_setting("--worker-url", "URL", "How pods reach --worker-listen.")
@_setting("--pod-per-task", None, "A new pod for each task.", is_flag=True)
@_setting("--max-pods", "N", "For each user.", default=8, type=click.IntRange(1))
@_setting("--pod-cpu", "N", "Cores, and tasks at once.", default=1, type=click.IntRange(1))
@_size("--pod-memory", "pod_memory", "A pod's memory limit. Default: 2GB.", default="2GB")
@_size("--pod-scratch", "pod_scratch", "A pod's /tmp. Default: 10GB.", default="10GB")
@_setting("--pod-template", "FILE", "Part of a pod's spec in YAML, merged into each worker's.")
@_setting(
    "--pod-wait",
    "SECONDS",
    "How long a job may wait for a pod to start.",
    default=300.0,
    type=click.FloatRange(1),
)
@_setting("--allowed-images", "GLOB,...", "Other images that jobs may ask for.")
def server(**given: Any) -> None:
    """Serve the API, keep users' files, and run their jobs.

    Each option can also be given in the environment: --database-url as MAPMILL_DATABASE_URL.
    """
    from platformdirs import user_data_path

    from mapmill.server.settings import OidcSettings, Quota, ServerSettings

    oidc = {name[5:]: value for name, value in given.items() if name.startswith("oidc_")}
    for_workers = given["worker_listen"]
    images = tuple((given["allowed_images"] or "").replace(",", " ").split())
    settings = ServerSettings(
        data=Path(given["data"] or user_data_path("mapmill") / "server").expanduser().resolve(),
        listen=address(given["listen"], "--listen"),
        worker_listen=for_workers and address(for_workers, "--worker-listen"),
        tls=(given["tls_cert"], given["tls_key"]),
        public_url=given["public_url"],
        database_url=given["database_url"],
        storage=given["storage"],
        storage_public_url=given["storage_public_url"],
        pods=_pods(given) if given["pod_image"] else None,
        oidc=OidcSettings(**oidc) if oidc["issuer"] else None,
        quota=Quota(
            given["max_running_jobs"], given["stored_bytes"], given["max_requests"], images
        ),
        workers=given["workers"] or 0 if given["pod_image"] else given["workers"],
        memory_bytes=given["memory_bytes"],
        trust_users=given["trust_users"],
        token=read_token(),
        worker_token=read_token("MAPMILL_WORKER_TOKEN"),
    )
    with needing("server", "mr server"):
        from mapmill.server.main import Server
    with suppress(KeyboardInterrupt):
        Server(settings).run()
