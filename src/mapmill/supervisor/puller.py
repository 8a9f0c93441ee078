"""`mr worker`: join a coordinator, fetch its job, and keep slots busy until the run is over."""

import os
import queue
import socket
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable

from msgspec.structs import replace

from mapmill.spec.errors import JobFailed, StorageError
from mapmill.spec.failure import Failure
from mapmill.spec.job import JobCode, RunSpec, WorkerSetup
from mapmill.spec.pull import PYTHON, Join, Orders, Report, Welcome
from mapmill.spec.units import plural
from mapmill.spec.version import VERSION
from mapmill.storage.archives import unzip
from mapmill.storage.local import naming
from mapmill.supervisor.link import Link
from mapmill.supervisor.process import WorkerProcess
from mapmill.supervisor.resources import share_out
from mapmill.supervisor.slot import Slot

# How long a worker that is told to leave waits to hand back its attempts.
_GOODBYE_S = 1


class Puller:
    def __init__(
        self, link: Link, workers: int | None, memory_bytes: int | None, say: Callable[[str], None]
    ) -> None:
        self._link, self._workers, self._memory_bytes, self._say = link, workers, memory_bytes, say
        self._name = f"{socket.gethostname()[:100]}-{os.getpid()}-{os.urandom(3).hex()}"

    def work(self) -> None:
        """Return only once the output is published."""
        while (orders := self._one_run()).state == "replaced":
            pass
        if orders.state == "failed":
            raise JobFailed(Failure(f"the job failed: {orders.message}"))

    def _one_run(self) -> Orders:
        link = self._link
        count = share_out(self._workers, self._memory_bytes, networked=True).workers
        # They load their libraries while we wait for the coordinator.
        processes = [WorkerProcess() for _ in range(count)]
        with tempfile.TemporaryDirectory(prefix="mapmill-", ignore_cleanup_errors=True) as scratch:
            try:
                welcome = link.insist(lambda: link.join(Join(VERSION, PYTHON, self._name, count)))
                if (spec := self._fetch(welcome, scratch)) is None:
                    return self._await_end(welcome)
                share = share_out(count, self._memory_bytes or welcome.memory_bytes, networked=True)
                setup = WorkerSetup(spec, share.buffer_bytes, scratch, link.access)
                self._say(f"Working for {link.access.url} with {plural(share.workers, 'slot')}.")
                slots = [
                    Slot(link, welcome.run, f"{self._name}-{at}", setup, processes.pop())
                    for at in range(share.workers)
                ]
            finally:
                for process in processes:
                    process.kill()
                    process.wait()
            return _run_slots(slots)

    def _fetch(self, welcome: Welcome, scratch: str) -> RunSpec | None:
        bundle, spec = f"{scratch}/job.zip", welcome.spec
        if not self._link.insist(lambda: self._link.fetch_job(bundle)):
            return None
        try:
            with naming("write in", scratch):
                unzip(bundle, scratch)
        except zipfile.BadZipFile as error:
            raise StorageError(f"the job arrived damaged: {error}") from None
        os.unlink(bundle)
        files = {name: f"{scratch}/{path}" for name, path in spec.files.items()}
        return replace(spec, code=JobCode(f"{scratch}/{spec.code.path}"), files=files)

    def _await_end(self, welcome: Welcome) -> Orders:
        report = Report(welcome.run, self._name, [])
        orders = self._link.insist(lambda: self._link.report(report))
        if orders.state != "running":
            return orders
        # The verdict is about to come, or else a restarted coordinator with the job.
        time.sleep(orders.beat_s / 4)
        return Orders("replaced")


def _run_slots(slots: list[Slot]) -> Orders:
    endings: queue.SimpleQueue[Orders | Exception | None] = queue.SimpleQueue()

    def work(slot: Slot) -> None:
        try:
            endings.put(slot.work())
        except Exception as error:
            endings.put(error)

    threads = {slot: threading.Thread(target=work, args=(slot,), daemon=True) for slot in slots}
    try:
        for thread in threads.values():
            thread.start()
        ending = endings.get()
    finally:
        busy = [threads[slot] for slot in slots if slot.busy]
        for slot in slots:
            slot.leave()
        deadline_s = time.monotonic() + _GOODBYE_S
        for thread in busy:
            thread.join(max(deadline_s - time.monotonic(), 0))
    if isinstance(ending, Exception):
        raise ending
    assert ending
    return ending
