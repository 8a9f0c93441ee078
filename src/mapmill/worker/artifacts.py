"""Downloads a job's artifacts (its code and side files), once for all slots of a worker."""

import os
import shutil
import tempfile
import threading
from dataclasses import dataclass, field

from mapmill.spec.job import RunSpec
from mapmill.spec.protocol import JoinedJob
from mapmill.storage.archives import unzip
from mapmill.storage.local import os_errors
from mapmill.worker.client import CoordinatorClient

# How many jobs stay cached that no slot serves now, since a slot may return to them.
_KEPT_UNUSED = 4


@dataclass
class JobArtifacts:
    """A local folder for one job's artifacts, with a count of the slots that use it."""

    folder: str
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    spec: RunSpec | None = None

    def fetch(self, client: CoordinatorClient, joined: JoinedJob) -> RunSpec | None:
        """The run's spec with local paths, or None if the run is already over."""
        with self.lock:
            self.spec = self.spec or self._download(client, joined)
            return self.spec

    def _download(self, client: CoordinatorClient, joined: JoinedJob) -> RunSpec | None:
        download = f"{self.folder}/download"
        for number, artifact in enumerate(joined.artifacts):
            if not client.download_artifact(number, download):
                return None
            path = f"{self.folder}/{artifact.path}"
            with os_errors("write in", self.folder):
                if artifact.unpack:
                    unzip(download, path, "the job's code or a --file")
                    os.unlink(download)
                else:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    # A side file may be a script, and a server does not keep modes.
                    os.chmod(download, 0o700)
                    os.replace(download, path)
        return joined.spec.under(self.folder)


class ArtifactCache:
    """A shared worker's `JobArtifacts` by run. The least recently used are evicted first."""

    def __init__(self, folder: str) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._by_run: dict[str, JobArtifacts] = {}

    def acquire(self, run: str) -> JobArtifacts:
        with self._lock, os_errors("write in", self._folder):
            artifacts = self._by_run.pop(run, None) or JobArtifacts(
                tempfile.mkdtemp(dir=self._folder)
            )
            artifacts.users += 1
            self._by_run[run] = artifacts
            return artifacts

    def release(self, run: str, run_is_over: bool) -> None:
        with self._lock:
            self._by_run[run].users -= 1
            if run_is_over and not self._by_run[run].users:
                self._remove(run)
        self.evict_unused(_KEPT_UNUSED)

    def evict_unused(self, kept: int = 0) -> None:
        with self._lock:
            unused = [
                run for run, artifacts in reversed(self._by_run.items()) if not artifacts.users
            ]
            for run in unused[kept:]:
                self._remove(run)

    def _remove(self, run: str) -> None:
        shutil.rmtree(self._by_run.pop(run).folder, ignore_errors=True)
