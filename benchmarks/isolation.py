"""Move the harness into a network namespace that has only loopback.

Spark opens ports and looks up addresses. Isolating the whole harness keeps that off the network
and gives every engine the same conditions.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
INSIDE = "MAPMILL_BENCHMARK_ISOLATED"
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1


def isolate() -> bool:
    """Start this program again inside a namespace. Return whether it is now in one."""
    if os.environ.pop(INSIDE, None):
        _bring_loopback_up()
        return True
    if not shutil.which(UNSHARE[0]) or subprocess.call([*UNSHARE, "true"]):
        return False
    command = [*UNSHARE, sys.executable, *sys.orig_argv[1:]]
    os.execvpe(command[0], command, {**os.environ, INSIDE: "1"})


def _bring_loopback_up() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
