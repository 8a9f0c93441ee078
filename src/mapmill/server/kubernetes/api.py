"""The Kubernetes API of one namespace, with a live copy of this server's Jobs and pods."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from urllib3.exceptions import HTTPError

from mapmill.server.kubernetes.manifests import Object
from mapmill.spec.errors import UsageError, needing

with needing("kubernetes", "--pod-image"):
    from kubernetes import client, config

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REQUEST_S, _WATCH_S = 15, 120
_log = logging.getLogger(__name__)


class ApiFailed(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _failure(error: Exception) -> ApiFailed:
    if not isinstance(error, client.ApiException):
        return ApiFailed(0, f"its API does not answer ({type(error).__name__})")
    with suppress(ValueError, KeyError, TypeError):
        return ApiFailed(error.status, json.loads(error.body or "")["message"])
    return ApiFailed(error.status, f"{error.status} {error.reason}")


class KubernetesApi:
    def __init__(self, namespace: str | None, selector: str) -> None:
        try:
            if _OWN_NAMESPACE.exists() and "KUBECONFIG" not in os.environ:
                config.load_incluster_config()
            else:
                config.load_kube_config()
        except (config.ConfigException, OSError) as error:
            raise UsageError(f"--pod-image needs access to Kubernetes: {error}") from None
        own = _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"
        self._namespace, self._selector = namespace or own, selector
        self._batch, self._core = client.BatchV1Api(), client.CoreV1Api()
        # By name. None until they have been listed.
        self.jobs: dict[str, Object] | None = None
        self.pods: dict[str, Object] | None = None
        self._troubles: dict[str, str] = {}

    @property
    def trouble(self) -> str:
        """Why the copy is not up to date, if it is not."""
        return max(self._troubles.values(), default="")

    def _open(self, method: Any, timeout_s: int = _REQUEST_S, **arguments: Any) -> Any:
        response = method(
            namespace=self._namespace,
            _preload_content=False,
            _request_timeout=timeout_s,
            **arguments,
        )
        if response.status >= 400:
            raise client.ApiException(http_resp=response)
        return response

    def _call(self, method: Any, harmless: int | None = None, **arguments: Any) -> Object:
        try:
            return dict(json.loads(self._open(method, **arguments).data))
        except (client.ApiException, HTTPError) as error:
            if (failure := _failure(error)).status != harmless:
                raise failure from None
            return {}

    def create_job(self, job: Object) -> Object:
        return self._call(self._batch.create_namespaced_job, body=job)

    def create_secret(self, secret: Object) -> None:
        self._call(self._core.create_namespaced_secret, 409, body=secret)

    def delete_job(self, name: str) -> None:
        """Its pods and its secret follow."""
        self._call(
            self._batch.delete_namespaced_job, 404, name=name, propagation_policy="Background"
        )

    def refusal_of(self, job: str) -> str:
        """Why a Job has no pod, which only an event tells."""
        wanted = f"involvedObject.name={job},reason=FailedCreate"
        events = self._call(self._core.list_namespaced_event, field_selector=wanted)["items"]
        return str(events[-1].get("message", "")) if events else ""

    def watch(self, changed: Callable[[], None]) -> None:
        listers = {"jobs": self._batch.list_namespaced_job, "pods": self._core.list_namespaced_pod}
        for kind, lister in listers.items():
            threading.Thread(target=self._mirror, args=(kind, lister, changed), daemon=True).start()

    def _mirror(self, kind: str, lister: Any, changed: Callable[[], None]) -> None:
        """Whenever a watch ends, expires or breaks, list afresh and watch from there."""
        while True:
            try:
                listing = self._call(lister, label_selector=self._selector)
                items = {item["metadata"]["name"]: item for item in listing["items"]}
                setattr(self, kind, items)
                self._troubles[kind] = ""
                changed()
                for line in self._open(
                    lister,
                    _WATCH_S + _REQUEST_S,
                    label_selector=self._selector,
                    watch=True,
                    resource_version=listing["metadata"]["resourceVersion"],
                    timeout_seconds=_WATCH_S,
                ):
                    if (event := json.loads(line))["type"] == "ERROR":
                        break
                    items[name := event["object"]["metadata"]["name"]] = event["object"]
                    if event["type"] == "DELETED":
                        del items[name]
                    changed()
            except (ApiFailed, client.ApiException, HTTPError, ValueError) as error:
                trouble = str(error if isinstance(error, ApiFailed) else _failure(error))
                if trouble != self.trouble:
                    _log.warning("cannot watch Kubernetes", extra={"kind": kind, "reason": trouble})
                self._troubles[kind] = trouble
            time.sleep(1)
