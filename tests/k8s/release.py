"""Our chart, installed on the node with real PostgreSQL, S3 and OIDC."""

import json
from contextlib import suppress

import httpx
from servers import User
from services import KEYS

from k8s.image import IMAGE
from k8s.node import eventually
from k8s.tools import CHART

WORKERS, SERVER = (f"app.kubernetes.io/component={name}" for name in ("worker", "server"))
MAX_PODS, POD_MEMORY_MB = 2, 600
ABSENT_IMAGE = "localhost/absent:1"


def names(items):
    return {item["metadata"]["name"] for item in items}


class Release:
    url = "http://127.0.0.1:8470"

    def __init__(self, node, database, bucket, realm, marks):
        self.node, self.bucket, self.realm, self.marks = node, bucket, realm, marks
        self._per_task = None
        secret = dict(zip(["s3-access-key", "s3-secret-key"], KEYS.values(), strict=True))
        node.create("secrets", "credentials", stringData=secret | {"database-url": database})

    def _values(self, per_task):
        env = {"MARKS": "/marks", "UV_FIND_LINKS": "/marks", "UV_OFFLINE": "1"}
        worker = {
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "volumeMounts": [{"name": "marks", "mountPath": "/marks"}],
        }
        return {
            "image": f"localhost/{IMAGE}",
            "secret": "credentials",
            "storage": {
                "url": f"{self.bucket.url}/team",
                "endpoint": self.bucket.env["AWS_ENDPOINT_URL"],
            },
            "oidc": {"issuer": self.realm.issuer},
            "server": {
                "env": {"AWS_EC2_METADATA_DISABLED": True},
                "podSpec": {"hostNetwork": True},
                # So that two cores hold two workers.
                "resources": {"requests": {"cpu": "0"}},
            },
            "workers": {
                "perTask": per_task,
                "maxPods": MAX_PODS,
                "memory": f"{POD_MEMORY_MB}MB",
                "scratch": "100MB",
                "waitSeconds": 45,
                "allowedImages": ["localhost/*"],
                "template": {
                    "hostNetwork": True,
                    "hostAliases": [
                        {"ip": "127.0.0.1", "hostnames": ["mapmill-server.default.svc"]}
                    ],
                    "containers": [worker],
                    "volumes": [{"name": "marks", "hostPath": {"path": str(self.marks)}}],
                },
            },
        }

    def install(self, per_task):
        if per_task != self._per_task:
            values, old = self.node.folder / "values.json", self.servers()
            values.write_text(json.dumps(self._values(per_task)))
            self.node.helm("upgrade", "--install", "mapmill", CHART, "--values", values)
            self._per_task = per_task
            self.await_server(old)
        return self

    def servers(self):
        return names(self.node.list("pods", SERVER))

    def await_server(self, old):
        def ready():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/readyz", trust_env=False).is_success

        def passes_its_probes(pod):
            return any(each["ready"] for each in pod["status"].get("containerStatuses", ()))

        eventually(lambda: not self.servers() & old)
        eventually(lambda: any(map(passes_its_probes, self.node.list("pods", SERVER))) and ready())

    def user(self, login):
        return User(self, self.realm.token(login))

    def workers(self, kind="pods"):
        return self.node.list(kind, WORKERS)

    def leftovers(self):
        """Whatever is not the chart's own, whether or not it has a worker's labels."""
        found = {
            (kind, name)
            for kind in ("jobs", "pods", "secrets")
            for name in names(self.node.list(kind))
        }
        ours = ("credentials", "sh.helm.", "mapmill-server-")
        return {(kind, name) for kind, name in found if not name.startswith(ours)}
