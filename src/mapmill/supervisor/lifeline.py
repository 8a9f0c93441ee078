"""A pipe whose closing kills a worker's process group, however the supervisor has died.

The worker takes no part, so it works while the worker is stopped or holds the interpreter's lock.
PR_SET_PDEATHSIG would follow the thread that started the worker, and spare the worker's children.
"""

import fcntl
import os
import signal
import subprocess

# Of this process's workers. They are never written to.
_writing_ends: set[int] = set()
# The subshell is left to init, so that nothing here has to wait for it.
_WATCH = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") >/dev/null 2>&1 &'


def _close_all() -> None:
    """A fork of the supervising program must not keep its workers alive."""
    while _writing_ends:
        os.close(_writing_ends.pop())


os.register_at_fork(after_in_child=_close_all)


class Lifeline:
    def __init__(self) -> None:
        # The worker must inherit `reading`, and keep it open.
        self.reading, self._writing = os.pipe()
        _writing_ends.add(self._writing)

    def attach(self, group: int) -> None:
        if choose_signal := getattr(fcntl, "F_SETSIG", None):
            # Linux sends the signal itself when the pipe becomes readable.
            fcntl.fcntl(self.reading, fcntl.F_SETOWN, -group)
            fcntl.fcntl(self.reading, choose_signal, signal.SIGKILL)
            fcntl.fcntl(self.reading, fcntl.F_SETFL, os.O_ASYNC)
        else:
            command = ["/bin/sh", "-c", _WATCH, str(group)]
            subprocess.run(command, stdin=self.reading, start_new_session=True, check=True)

    def close(self) -> None:
        if self._writing in _writing_ends:
            _writing_ends.remove(self._writing)
            os.close(self._writing)
