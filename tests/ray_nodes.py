"""A real Ray cluster of a head and two nodes. It must run where there is only loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Without these, Ray asks cloud metadata addresses and a public DNS server.
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
}


class RayNodes:
    def __init__(self, stack, **environment):
        # Short, for the sake of Ray's sockets.
        home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        )
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {**QUIET, "HOME": home, "RAY_TMPDIR": home}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = {**os.environ, **self.env, **environment}
        self._keeper = stack.enter_context(
            subprocess.Popen([sys.executable, __file__], env=env, **pipes)
        )
        self.env["RAY_ADDRESS"] = self._answer()

    def _answer(self):
        return next(line for line in self._keeper.stdout if line.startswith("answer ")).split()[1]

    def kill(self, node):
        """By its ID. Another takes its place."""
        print(node, file=self._keeper.stdin, flush=True)
        self._answer()


def keep():
    from ray.cluster_utils import Cluster

    node = {
        "node_ip_address": "127.0.0.1",
        "object_store_memory": int(os.environ.get("STORE_MB", 100)) << 20,
    }
    checks = {"health_check_period_ms": 1000, "health_check_failure_threshold": 5}
    cluster = Cluster(
        True,
        head_node_args=node | {"num_cpus": 0, "include_dashboard": False, "_system_config": checks},
    )
    try:
        nodes = [cluster.add_node(num_cpus=1, **node) for _ in range(2)]
        print("answer", cluster.address, flush=True)
        for line in sys.stdin:
            cluster.remove_node(
                next(each for each in nodes if each.node_id == line.strip()), allow_graceful=False
            )
            nodes.append(cluster.add_node(num_cpus=1, **node))
            print("answer killed", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    keep()
