"""A real Kubernetes cluster of one node, whose pods share the caller's private network."""

import json
import os
import secrets
import ssl
import subprocess
import sys
import time
from contextlib import suppress

import httpx
from support import ROOT

from k8s.boot import API_ADDRESS, NODE_ADDRESS
from k8s.kernel import UNSHARE, nested_cgroups
from k8s.tools import call, program


def eventually(condition, timeout_s=180):
    """Like `wait_until`, but slow enough to leave an emulated API server time for its work."""
    deadline_s = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.5)
    return found


def write_credentials(folder):
    call(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=node"),
        *("-addext", f"subjectAltName=IP:{API_ADDRESS}", "-keyout", "key.pem", "-out", "cert.pem"),
        cwd=folder,
    )
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    cluster = {"server": f"https://{API_ADDRESS}", "certificate-authority": f"{folder}/cert.pem"}
    config = {
        "clusters": [{"name": "node", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "node", "context": {"cluster": "node", "user": "tests"}}],
        "current-context": "node",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))


class Node:
    """Works in the namespace `default`."""

    def __init__(self, folder):
        self.folder = folder
        token = (folder / "tokens.csv").read_text().partition(",")[0]
        self.api = httpx.Client(
            base_url=f"https://{API_ADDRESS}",
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "cert.pem"),
            timeout=60,
            trust_env=False,
        )

    def boot(self, images, stack):
        for address in (API_ADDRESS, NODE_ADDRESS):
            call("ip", "address", "add", f"{address}/32", "dev", "lo")
        (self.folder / "images.tar").symlink_to(images)
        groups = stack.enter_context(nested_cgroups())
        join = "".join(f"echo $$ > {group}/cgroup.procs && " for group in groups) + 'exec "$@"'
        command = [
            "sh",
            "-c",
            join,
            "sh",
            *UNSHARE,
            "--mount-proc",
            sys.executable,
            "-m",
            "k8s.boot",
        ]
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT / "tests")}
        process = stack.enter_context(subprocess.Popen(command, cwd=self.folder, env=env))
        stack.callback(process.kill)
        stack.callback(self.api.close)

        def says(path, text):
            assert process.poll() is None, "the node has ended"
            with suppress(httpx.TransportError):
                answer = self.api.get(path)
                return answer.is_success and text in answer.text

        eventually(lambda: says("/readyz", "ok"), 400)
        (self.folder / "api-ready").touch()
        eventually(lambda: says("/api/v1/nodes/node", "KubeletReady"), 400)
        eventually(lambda: says(self._path("configmaps"), "kube-root-ca.crt"))
        return self

    def _path(self, kind):
        return f"/{'apis/batch/v1' if kind == 'jobs' else 'api/v1'}/namespaces/default/{kind}"

    def list(self, kind, labels=""):
        answer = self.api.get(self._path(kind), params={"labelSelector": labels})
        return answer.raise_for_status().json()["items"]

    def create(self, kind, name, labels=None, **fields):
        body = {"metadata": {"name": name, "labels": labels}, **fields}
        answer = self.api.post(self._path(kind), json=body)
        assert answer.is_success, answer.text

    def delete(self, kind, name):
        self.api.delete(f"{self._path(kind)}/{name}").raise_for_status()

    def remove_pod(self, name, evict=False):
        path = f"{self._path('pods')}/{name}"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        answer = (
            self.api.post(f"{path}/eviction", json=eviction) if evict else self.api.delete(path)
        )
        assert answer.is_success or answer.status_code == 404, answer.text

    def cordon(self, closed):
        headers = {"Content-Type": "application/merge-patch+json"}
        change = {"spec": {"unschedulable": closed}}
        self.api.patch("/api/v1/nodes/node", json=change, headers=headers).raise_for_status()

    def helm(self, *arguments):
        env = {**os.environ, "KUBECONFIG": f"{self.folder}/kubeconfig", "HOME": str(self.folder)}
        return call(*program("helm"), *arguments, env=env)

    def pod_logs(self, prefix):
        paths = sorted(self.folder.glob(f"pods/default_{prefix}*/*/*.log"))
        return "".join(path.read_text() for path in paths)
