"""Read from a pod's status why it has ended, or why it does not start."""

from dataclasses import dataclass

from mapmill.server.pods.manifests import Object

_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
_KILLED = 137


@dataclass(frozen=True)
class PodTermination:
    # Follows "its worker".
    how: str
    out_of_memory: bool = False


@dataclass(frozen=True)
class PendingReason:
    text: str
    # It may pass when other pods end.
    lack_of_room: bool = False


DELETED = PodTermination("was deleted")


def _state(pod: Object, name: str) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    worker: Object = next((each for each in statuses if each["name"] == "worker"), {})
    return dict(worker.get("state", {}).get(name, {}))


def _condition(item: Object, name: str, status: str = "True") -> Object | None:
    conditions = item.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (name, status)), None)


def death_of(pod: Object) -> PodTermination | None:
    status, ended = pod.get("status", {}), _state(pod, "terminated")
    disruption = _condition(pod, "DisruptionTarget")
    if disruption or status.get("reason") == "Evicted":
        return PodTermination(
            f"was evicted: {status.get('message') or (disruption or {}).get('message')}"
        )
    if "deletionTimestamp" in pod["metadata"]:
        return DELETED
    # Not every runtime marks a container that the kernel killed.
    if ended.get("reason") == "OOMKilled" or ended.get("exitCode") == _KILLED:
        return PodTermination("ran out of memory", out_of_memory=True)
    if ended.get("exitCode") or status.get("phase") == "Failed":
        words = (ended.get("message") or status.get("message") or "").strip().rpartition("\n")[2]
        return PodTermination(
            f"exited with status {ended.get('exitCode', 'unknown')}: {words}".rstrip(": ")
        )
    return None


def pending_reason_of(pod: Object) -> PendingReason | None:
    if unplaced := _condition(pod, "PodScheduled", "False"):
        return PendingReason(
            f"a pod cannot be placed: {unplaced.get('message')}", lack_of_room=True
        )
    waiting = _state(pod, "waiting")
    if (reason := waiting.get("reason")) and reason not in _ON_ITS_WAY:
        what = "a pod's image cannot be pulled" if "Image" in reason else "a pod cannot start"
        return PendingReason(f"{what}: {waiting.get('message') or reason}")
    return None


def refusal(message: str) -> PendingReason:
    return PendingReason(f"Kubernetes refuses a pod: {message}", "exceeded quota" in message)


def is_over(job: Object) -> bool:
    ended = any(_condition(job, name) for name in ("Complete", "Failed"))
    return ended or "deletionTimestamp" in job["metadata"]
