"""`mr server`, which builds the server's settings from options and environment variables."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mapmill.cli.job_options import Command, size_option
from mapmill.spec.addresses import DEFAULT_SERVER, address, read_token
from mapmill.spec.errors import UsageError, needing
from mapmill.spec.formats import MAX_WORKERS

if TYPE_CHECKING:
    from mapmill.server.settings import PodSettings


def _variable(flag: str) -> str:
    return f"MAPMILL{flag[1:].upper().replace('-', '_')}"


def _setting(
    flag: str, metavar: str | None, help: str, **more: Any
) -> Callable[[Command], Command]:
    more["show_default"] = bool(more.get("default"))
    return click.option(flag, metavar=metavar, help=help, envvar=_variable(flag), **more)


def _size(flag: str, name: str, help: str, **more: Any) -> Callable[[Command], Command]:
    return size_option(flag, name, help, envvar=_variable(flag), **more)


def _pod_template(path: str | None) -> dict[str, Any]:
    with needing("kubernetes", "--pod-image"):
        import yaml
    try:
        template = yaml.safe_load(Path(path).read_bytes()) if path else None
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read --pod-template: {error}") from None
    if not isinstance(template, dict | None):
        raise UsageError("--pod-template must hold a mapping, as a pod's spec does")
    return template or {}


def _pods(given: dict[str, Any]) -> "PodSettings":
    from mapmill.server.settings import PodSettings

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
        template=_pod_template(given["pod_template"]),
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
