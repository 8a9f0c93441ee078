"""A coordinator and its workers on this machine, with all data passing through the coordinator.

Ends when the workers do, which is when the output is published. With `--kill`, each core has a
worker of its own, and one is killed two seconds in and started again at once.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

MR = [sys.executable, "-m", "mapmill"]
KILL_AFTER_S = 2


def new_address() -> str:
    """A free address for a coordinator, whose token is put in the environment."""
    os.environ["MAPMILL_TOKEN"] = os.urandom(16).hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def main(name: str, folder: str, output: str, *options: str) -> None:
    address = new_address()
    job = str(Path(__file__).parents[1] / "jobs" / f"{name}.py")
    passed_on = [option for option in options if option != "--kill"]
    command = [*MR, "coordinator", job, folder, "-o", output, "--listen", address, *passed_on]
    worker = [*MR, "worker", address, "--wait", "20"]
    with subprocess.Popen(command) as coordinator:
        if "--kill" in options:
            worker += ["--workers", "1"]
            workers = [subprocess.Popen(worker) for _ in range(os.cpu_count() or 1)]
            time.sleep(KILL_AFTER_S)
            workers[0].kill()
            workers[0] = subprocess.Popen(worker)
        else:
            workers = [subprocess.Popen(worker)]
        status = max(each.wait() for each in workers)
        coordinator.terminate()
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
