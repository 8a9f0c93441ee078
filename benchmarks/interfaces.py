"""Start a server, a Ray cluster and a slow S3, and time the cases that can use them.

Needs `make services`. All of them share this machine, where there is only loopback.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import bucket
from benchmarks.engines import ROOT
from benchmarks.isolation import INSIDE, isolate

sys.path.append(str(ROOT / "tests"))

from ray_nodes import RayNodes
from servers import Server
from services import Bucket, Relay, start_s3
from support import Processes

S3_DELAY_S = 0.02

if __name__ == "__main__":
    if not isolate():
        sys.exit("Ray needs `unshare -rn`")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as name, Processes(name) as stack:
        stored = Bucket(start_s3(Path(name), stack))
        env = {
            **Server(stack.start, data=Path(name, "data")).launch().user().env,
            **RayNodes(stack).env,
            **stored.env,
            "AWS_ENDPOINT_URL": Relay(stored.port, S3_DELAY_S).url,
            bucket.BUCKET: stored.name,
            bucket.ENDPOINT: stored.env["AWS_ENDPOINT_URL"],
            INSIDE: "1",
        }
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            *(sys.argv[1:] or ["width", "everyday-forms"]),
        ]
        status = subprocess.call(command, env=env)
    sys.exit(status)
