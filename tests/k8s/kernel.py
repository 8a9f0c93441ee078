"""What the node needs from the kernel. Run as a script, it exits with what is lacking."""

import ctypes
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = ("blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids")
UNSHARE = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child"]
_CLONE_NEWNET = 0x40000000


def _own_cgroups():
    """By the name of the hierarchy's folder."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, name, path = line.split(":", 2)
        name = name.removeprefix("name=") or "unified"
        if (CGROUPS / name).is_dir():
            found[name] = CGROUPS / name / path.lstrip("/")
    return found


def lacking():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "root on Linux"
    own = _own_cgroups()
    if missing := [name for name in CONTROLLERS if not os.access(own.get(name, ""), os.W_OK)]:
        return f"a writable cgroup v1 hierarchy for each of {', '.join(missing)}"
    if "overlay" not in Path("/proc/filesystems").read_text():
        return "overlayfs"
    if subprocess.run([*UNSHARE, "--net", "true"]).returncode:
        return "namespaces"
    return None


@contextmanager
def private_network():
    """Confine this thread, and whatever it starts, to a new network that leads nowhere."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def nested_cgroups():
    """New groups below our own, so that our limits hold for the node. Yields their folders."""
    name = f"node-{uuid.uuid4().hex[:8]}"
    groups = {kind: parent / name for kind, parent in _own_cgroups().items()}
    try:
        for group in groups.values():
            group.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            (groups["cpuset"] / setting).write_text((groups["cpuset"].parent / setting).read_text())
        yield list(groups.values())
    finally:
        # A group can go only once its killed processes have.
        deadline_s = time.monotonic() + 30
        while any(map(Path.exists, groups.values())) and time.monotonic() < deadline_s:
            for group in groups.values():
                for folder, _, _ in os.walk(group, topdown=False):
                    with suppress(OSError):
                        os.rmdir(folder)
            time.sleep(0.1)


if __name__ == "__main__":
    sys.exit((what := lacking()) and f"The Kubernetes node needs {what}.")
