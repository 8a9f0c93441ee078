"""The code and side files of the jobs that a worker serves, fetched once for all its slots."""

import os
import shutil
import tempfile
import threading
from dataclasses import dataclass, field
from functools import partial

from mapmill.spec.job import RunSpec
from mapmill.spec.protocol import JoinedJob
from mapmill.storage.archives import unzip
from mapmill.storage.local import os_errors
from mapmill.worker.client import CoordinatorClient

# Jobs that no slot serves now, but that may come back.
_KEPT_UNUSED = 4


@dataclass
class JobArtifacts:
    folder: str
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    spec: RunSpec | None = None

    def fill(self, client: CoordinatorClient, welcome: JoinedJob) -> RunSpec | None:
        """The run's spec with local paths, or None if the run is already over."""
        with self.lock:
            self.spec = self.spec or self._fetch(client, welcome)
            return self.spec

    def _fetch(self, client: CoordinatorClient, welcome: JoinedJob) -> RunSpec | None:
        download = f"{self.folder}/download"
        for number, parcel in enumerate(welcome.parcels):
            if not client.insist(partial(client.fetch_parcel, number, download)):
                return None
            path = f"{self.folder}/{parcel.path}"
            with os_errors("write in", self.folder):
                if parcel.unpack:
                    unzip(download, path, "the job's code or a --file")
                    os.unlink(download)
                else:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    # A side file may be a script, and a server does not keep modes.
                    os.chmod(download, 0o700)
                    os.replace(download, path)
        return welcome.spec.under(self.folder)


class ArtifactCache:
    def __init__(self, folder: str) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._shelves: dict[str, JobArtifacts] = {}

    def take(self, run: str) -> JobArtifacts:
        with self._lock, os_errors("write in", self._folder):
            artifacts = self._shelves.pop(run, None) or JobArtifacts(
                tempfile.mkdtemp(dir=self._folder)
            )
            artifacts.users += 1
            self._shelves[run] = artifacts
            return artifacts

    def give_back(self, run: str, over: bool) -> None:
        with self._lock:
            self._shelves[run].users -= 1
            if over and not self._shelves[run].users:
                self._remove(run)
        self.tidy(_KEPT_UNUSED)

    def tidy(self, kept: int = 0) -> None:
        with self._lock:
            unused = [
                run for run, artifacts in reversed(self._shelves.items()) if not artifacts.users
            ]
            for run in unused[kept:]:
                self._remove(run)

    def _remove(self, run: str) -> None:
        shutil.rmtree(self._shelves.pop(run).folder, ignore_errors=True)
