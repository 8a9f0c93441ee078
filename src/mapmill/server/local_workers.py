"""An `mr worker` on the server's own machine, started again if it dies."""

import logging
import os
import subprocess
import sys
from contextlib import suppress

# Jobs have no business with the server's credentials.
_WITHHELD = ("MAPMILL_", "AWS_", "PG", "KUBE")
# It ends by itself this long after the server has been killed.
_PATIENCE_S = 3
_log = logging.getLogger(__name__)


class LocalWorkers:
    def __init__(self, url: str, token: str, slots: int | None, memory_bytes: int | None) -> None:
        self._command = [sys.executable, "-P", "-m", "mapmill", "worker", url]
        for option, value in {
            "--wait": _PATIENCE_S,
            "--workers": slots,
            "--memory": memory_bytes,
        }.items():
            self._command += [option, str(value)] if value else []
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
        self._environment = {**kept, "MAPMILL_TOKEN": token}
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def run(self) -> None:
        """Until it dies."""
        if self._stopped:
            return
        with subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            start_new_session=True,
        ) as self._process:
            _log.info("local workers started", extra={"pid": self._process.pid})
            for line in self._process.stdout or ():
                _log.info("local workers", extra={"text": line.decode(errors="replace").rstrip()})

    def stop(self) -> None:
        self._stopped = True
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
