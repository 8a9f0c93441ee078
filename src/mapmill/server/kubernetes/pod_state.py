"""Read from a pod's status why it has ended, or why it does not start.

The pods of one job, as far as the server knows them.
"""

import time
from dataclasses import dataclass, field

from mapmill.cluster.broker import TaskBroker
from mapmill.cluster.fair_share import JobShare
from mapmill.scheduler.scheduler import LEASE_S
from mapmill.server.kubernetes.manifests import Object

_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
_KILLED = 137
# Kubernetes Jobs in a row whose pods may all die before they report.
FALSE_STARTS = 2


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


@dataclass
class WorkerPod:
    """One Kubernetes Job, which has one pod at a time."""

    since_s: float = field(default_factory=time.monotonic)
    seen: bool = False
    has_secret: bool = False
    # The pod that has reported.
    pod: str = ""
    pod_seen: bool = False
    heard_s: float = 0
    # It gets no further task.
    leaving: bool = False
    pending_reason: PendingReason | None = None
    asked_s: float = 0


@dataclass
class PodGroup:
    broker: TaskBroker
    token: str
    image: str
    share: JobShare
    worker_pods: dict[str, WorkerPod] = field(default_factory=dict)
    refusal: PendingReason | None = None
    # What has gone wrong with the API in the latest round.
    outage: PendingReason | None = None
    false_starts: int = 0
    # Since when no pod has worked for it, although one should.
    stuck_s: float | None = None
    verdict: str = ""

    def pod_of(self, slot: str) -> tuple[str, WorkerPod] | None:
        """A slot's name begins with its pod's, and that with its Job's."""
        return next(
            (each for each in list(self.worker_pods.items()) if slot.startswith(f"{each[0]}-")),
            None,
        )

    @property
    def pending_reason(self) -> PendingReason | None:
        found = (worker_pod.pending_reason for worker_pod in list(self.worker_pods.values()))
        return next(filter(None, found), self.outage or self.refusal)

    def examine(self, worker_pod: WorkerPod, pods: dict[str, Object]) -> bool:
        """Whether its working pod has died. The pods are its own."""
        if worker_pod.pod:
            worker_pod.pending_reason = None
            # A pod may report before the watch has brought it.
            worker_pod.pod_seen |= worker_pod.pod in pods
            death = (
                death_of(pods[worker_pod.pod])
                if worker_pod.pod in pods
                else DELETED
                if worker_pod.pod_seen
                else None
            )
            if time.monotonic() - worker_pod.heard_s > LEASE_S:
                death = death or PodTermination(f"was silent for {LEASE_S} s")
            if death:
                self.broker.lose(f"{worker_pod.pod}-", f"pod {death.how}", death.out_of_memory)
            return death is not None
        for pod in sorted(pods.values(), key=lambda each: each["metadata"]["creationTimestamp"]):
            if death := death_of(pod):
                worker_pod.pending_reason = PendingReason(f"a pod {death.how}")
            else:
                worker_pod.pending_reason = pending_reason_of(pod) or (
                    worker_pod.pending_reason if len(pods) > 1 else None
                )
        return False
