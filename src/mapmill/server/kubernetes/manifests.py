"""What is asked of Kubernetes for one worker."""

from typing import Any

from mapmill.server.settings import PodSettings

Object = dict[str, Any]
JOB_LABEL, SERVER_LABEL = "mapmill/job", "mapmill/server"
_USER = 10_001
# For a pod that dies before it has reported. One that dies later is replaced at once, by us.
_BACKOFF_LIMIT = 2
# Only for when the server never comes back.
_KEPT_S, _PATIENCE_S = 600, 900
# The rest of the pod's limit is for what user code holds.
_ENGINE_SHARE = 0.5


def _merged(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {name: _merged(ours.get(name), value) for name, value in theirs.items()}
    return ours + theirs if isinstance(ours, list) and isinstance(theirs, list) else theirs


def _container(settings: PodSettings, name: str, image: str) -> Object:
    amounts = {
        "cpu": str(settings.cpu),
        "memory": str(settings.memory_bytes),
        "ephemeral-storage": str(settings.scratch_bytes),
    }
    options = {
        "--workers": 1 if settings.per_task else settings.cpu,
        "--memory": int(settings.memory_bytes * _ENGINE_SHARE),
        "--wait": _PATIENCE_S,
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
        "resources": {"requests": amounts, "limits": amounts},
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
            "ttlSecondsAfterFinished": _KEPT_S,
            "template": {"metadata": {"labels": labels}, "spec": _merged(pod, template)},
        },
    }


def secret_of(job: Object, token: str) -> Object:
    """It belongs to the Job and goes with it, so the server need not read or delete secrets."""
    name, labels, uid = (job["metadata"][field] for field in ("name", "labels", "uid"))
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
        "immutable": True,
        "stringData": {"token": token},
    }
