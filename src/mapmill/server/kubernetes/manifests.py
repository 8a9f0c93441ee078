"""Builds the Kubernetes manifests of one worker: a Job, and a Secret with its token."""

from typing import Any

from mapmill.server.settings import PodSettings

Object = dict[str, Any]
JOB_LABEL, SERVER_LABEL = "mapmill/job", "mapmill/server"
_USER = 10_001
# Retries of a pod that dies before its first report. The provisioner replaces one that dies later.
_BACKOFF_LIMIT = 2
# These clean up if the server never comes back.
_FINISHED_TTL_S, _WORKER_WAIT_S = 600, 900
# The share of a pod's memory that the engine may use. The rest is left for user code.
_ENGINE_SHARE = 0.5


def _merged(base: Any, overrides: Any) -> Any:
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {name: _merged(base.get(name), value) for name, value in overrides.items()}
    return base + overrides if isinstance(base, list) and isinstance(overrides, list) else overrides


def _container(settings: PodSettings, name: str, image: str) -> Object:
    resources = {
        "cpu": str(settings.cpu),
        "memory": str(settings.memory_bytes),
        "ephemeral-storage": str(settings.scratch_bytes),
    }
    options = {
        "--workers": 1 if settings.per_task else settings.cpu,
        "--memory": int(settings.memory_bytes * _ENGINE_SHARE),
        "--wait": _WORKER_WAIT_S,
    }
    return {
        "name": "worker",
        "image": image,
        "command": ["mr", "worker", settings.worker_url, *(f"{k}={v}" for k, v in options.items())],
        "env": [
            {"name": "HOME", "value": "/tmp"},
            {
                "name": "MAPMILL_TOKEN",
                "valueFrom": {"secretKeyRef": {"name": name, "key": "token"}},
            },
            {
                "name": "MAPMILL_WORKER_NAME",
                "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}},
            },
        ],
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
    }


def job_of(settings: PodSettings, name: str, image: str, labels: dict[str, str]) -> Object:
    labels = {
        "app.kubernetes.io/name": "mapmill",
        "app.kubernetes.io/component": "worker",
        **labels,
    }
    template = dict(settings.template)
    changes, *others = template.pop("containers", None) or [{}]
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 3,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_merged(_container(settings, name, image), changes), *others],
        "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": str(settings.scratch_bytes)}}],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": _BACKOFF_LIMIT,
            "ttlSecondsAfterFinished": _FINISHED_TTL_S,
            "template": {"metadata": {"labels": labels}, "spec": _merged(pod, template)},
        },
    }


def secret_of(job: Object, token: str) -> Object:
    """Build a Secret that the Job owns, so that the server need not read or delete Secrets."""
    name, labels, uid = (job["metadata"][field] for field in ("name", "labels", "uid"))
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
        "immutable": True,
        "stringData": {"token": token},
    }
