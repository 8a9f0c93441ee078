"""The server's entry point, which connects its parts."""

import gc
import json
import logging
import secrets
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

from mapmill.cluster.fair_share import FairSharePool
from mapmill.cluster.http import Listener, WorkerEndpoint, token_digest
from mapmill.identity.token_files import announce_local_server, secret_in
from mapmill.server.accounts import Accounts, TokenVerifier
from mapmill.server.api.app import ServerMetrics, make_app
from mapmill.server.api.routes import Service
from mapmill.server.background import LocalWorkers, PeriodicTask
from mapmill.server.console.pages import mount_console
from mapmill.server.db.database import Database, Leadership
from mapmill.server.errors import LeadershipLost
from mapmill.server.files.store import LocalFileStore, S3FileStore
from mapmill.server.files.uploads import Files, expire_uploads, sweep
from mapmill.server.jobs.dispatcher import Dispatcher, ServerContext
from mapmill.server.jobs.queries import Jobs
from mapmill.server.settings import ServerSettings
from mapmill.spec.addresses import is_loopback
from mapmill.spec.errors import StorageError
from mapmill.storage.local import os_errors

if TYPE_CHECKING:
    from mapmill.server.kubernetes.provisioner import PodProvisioner

_log = logging.getLogger(__name__)
_BUILTIN_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class _JsonLines(logging.Formatter):
    """Formats logs as JSON lines. They never hold a token, a URL or a user's data."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _BUILTIN_FIELDS},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def log_to_standard_error() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("mapmill").setLevel(logging.INFO)


class Server:
    """One server process. It waits to become the leader, then serves until stopped or replaced."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._metrics = settings, ServerMetrics()
        self._public = Listener(*settings.listen, *settings.tls)
        self._worker_listener = settings.worker_listen and Listener(
            *settings.worker_listen, *settings.tls
        )
        with os_errors("write", str(settings.data)):
            settings.data.mkdir(0o700, parents=True, exist_ok=True)
        self._database = Database(settings.database_url, settings.data)
        self._s3_store = (
            S3FileStore(settings.storage, settings.storage_public_url) if settings.storage else None
        )
        self._endpoint, self._pool = WorkerEndpoint(), FairSharePool()

    def run(self) -> None:
        settings, public = self._settings, self._public
        log_to_standard_error()
        mount_console(app := make_app(settings, self._metrics))
        public.serve(app)
        _log.info("listening", extra={"url": public.url})
        if not public.cert_file and not is_loopback(public.host):
            _log.warning("without --tls-cert or a proxy, tokens cross the network unencrypted")
        leadership = Leadership(self._database)
        leadership.acquire()
        with ExitStack() as stack:
            app.state.service = self._start_services(stack)
            self._metrics.leading.set(1)
            # Exempt imported modules from garbage collection, whose scans would stall requests.
            gc.freeze()
            _log.info("ready", extra={"url": public.url})
            try:
                while True:
                    time.sleep(1)
                    leadership.confirm()
            except LeadershipLost:
                raise StorageError("another server has taken over the database") from None

    def _authority(self) -> TokenVerifier | str:
        settings = self._settings
        if settings.oidc:
            (provider := TokenVerifier(settings.oidc)).refresh()
            return provider
        path = settings.data / "token"
        announce_local_server(self._public.url, None if settings.token else path)
        if settings.token:
            return settings.token
        _log.info("the token is in a file", extra={"path": path})
        return secret_in(path)

    def _pod_provisioner(self) -> "PodProvisioner | None":
        if self._settings.pods is None:
            return None
        from mapmill.server.kubernetes.provisioner import PodProvisioner

        # Servers with other databases may share the namespace.
        return PodProvisioner(self._settings.pods, token_digest(self._database.secret)[:12])

    def _start_services(self, stack: ExitStack) -> Service:
        settings, database, quota = self._settings, self._database, self._settings.quota
        file_store = self._s3_store or LocalFileStore(settings.data / "storage", database.secret)
        dispatch_task, gc_task = PeriodicTask("dispatch", 5), PeriodicTask("sweep", 60)

        def changed() -> None:
            dispatch_task.trigger()
            gc_task.trigger()

        def ended(state: str) -> None:
            self._metrics.jobs_ended.labels(state).inc()
            changed()

        pod_provisioner = self._pod_provisioner()
        provisioner = pod_provisioner or self._pool
        context = ServerContext(database, file_store, quota, self._endpoint, provisioner)
        dispatcher = Dispatcher(context, ended)
        # Dispatch before serving workers, so that a resumed job's workers are not rejected.
        dispatcher.dispatch()
        if pod_provisioner:
            pod_provisioner.start(dispatcher.running)
        dispatch_task.start(dispatcher.dispatch)
        gc_task.start(partial(sweep, database, file_store, dispatcher.running))
        PeriodicTask("expire uploads", 3600).start(partial(expire_uploads, database))
        self._serve_workers(stack)
        return Service(
            database,
            file_store,
            Accounts(database, quota, self._authority()),
            Files(database, file_store, quota, gc_task.trigger),
            Jobs(database, file_store, quota, changed),
            provisioner.slots,
        )

    def _serve_workers(self, stack: ExitStack) -> None:
        settings, endpoint = self._settings, self._endpoint
        if settings.worker_token:
            endpoint.pools[token_digest(settings.worker_token)] = self._pool
        if self._worker_listener:
            self._worker_listener.serve(endpoint.app)
            _log.info("listening for workers", extra={"url": self._worker_listener.url})
        if settings.workers != 0:
            listener, token = Listener("127.0.0.1", 0), secrets.token_urlsafe()
            endpoint.pools[token_digest(token)] = self._pool
            listener.serve(endpoint.app)
            workers = LocalWorkers(listener.url, token, settings.workers, settings.memory_bytes)
            stack.callback(workers.stop)
            PeriodicTask("local workers", 1).start(workers.run)
