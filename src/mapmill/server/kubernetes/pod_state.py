"""The state of each job's worker pods, and why a pod has ended or does not start."""

import time
from dataclasses import dataclass, field

from mapmill.cluster.broker import TaskBroker
from mapmill.cluster.fair_share import JobShare
from mapmill.scheduler.scheduler import LEASE_S
from mapmill.server.kubernetes.manifests import Object

_STARTING_REASONS = ("ContainerCreating", "PodInitializing")
_SIGKILL_EXIT_CODE = 137
# A job fails after this many Kubernetes Jobs in a row whose pods all died before reporting.
MAX_FAILED_STARTS = 2


@dataclass(frozen=True)
class PodTermination:
    """How a pod ended."""

    # Completes a sentence that begins with "pod".
    how: str
    out_of_memory: bool = False


@dataclass(frozen=True)
class PendingReason:
    """Why a pod has not started, as shown in the job's status."""

    text: str
    # Whether it may be resolved when other pods end.
    no_capacity: bool = False


DELETED = PodTermination("was deleted")


def _state(pod: Object, name: str) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    worker: Object = next((each for each in statuses if each["name"] == "worker"), {})
    return dict(worker.get("state", {}).get(name, {}))


def _condition(item: Object, name: str, status: str = "True") -> Object | None:
    conditions = item.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (name, status)), None)


def termination_of(pod: Object) -> PodTermination | None:
    status, ended = pod.get("status", {}), _state(pod, "terminated")
    disruption = _condition(pod, "DisruptionTarget")
    if disruption or status.get("reason") == "Evicted":
        message = status.get("message") or (disruption or {}).get("message")
        return PodTermination(f"was evicted: {message}")
    if "deletionTimestamp" in pod["metadata"]:
        return DELETED
    # Not every runtime marks a container that the kernel killed.
    if ended.get("reason") == "OOMKilled" or ended.get("exitCode") == _SIGKILL_EXIT_CODE:
        return PodTermination("ran out of memory", out_of_memory=True)
    if ended.get("exitCode") or status.get("phase") == "Failed":
        message = ended.get("message") or status.get("message") or ""
        code, last_line = ended.get("exitCode", "unknown"), message.strip().rpartition("\n")[2]
        return PodTermination(f"exited with status {code}: {last_line}".rstrip(": "))
    return None


def pending_reason_of(pod: Object) -> PendingReason | None:
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return PendingReason(
            f"a pod cannot be placed: {unscheduled.get('message')}", no_capacity=True
        )
    waiting = _state(pod, "waiting")
    if (reason := waiting.get("reason")) and reason not in _STARTING_REASONS:
        what = "a pod's image cannot be pulled" if "Image" in reason else "a pod cannot start"
        return PendingReason(f"{what}: {waiting.get('message') or reason}")
    return None


def rejection(message: str) -> PendingReason:
    return PendingReason(f"Kubernetes refuses a pod: {message}", "exceeded quota" in message)


def has_ended(job: Object) -> bool:
    ended = any(_condition(job, name) for name in ("Complete", "Failed"))
    return ended or "deletionTimestamp" in job["metadata"]


@dataclass
class WorkerPod:
    """One worker: a Kubernetes Job, which has one pod at a time."""

    since_s: float = field(default_factory=time.monotonic)
    seen: bool = False
    has_secret: bool = False
    # The name of its pod, once that has reported to the server.
    pod: str = ""
    pod_seen: bool = False
    reported_s: float = 0
    # It gets no further task.
    draining: bool = False
    pending_reason: PendingReason | None = None
    events_read_s: float = 0


@dataclass
class PodGroup:
    """The worker pods of one Mapmill job."""

    broker: TaskBroker
    token: str
    image: str
    share: JobShare
    workers: dict[str, WorkerPod] = field(default_factory=dict)
    # Why the last pod could not be created or started.
    start_error: PendingReason | None = None
    # The Kubernetes API's error in the latest reconcile pass.
    api_error: PendingReason | None = None
    failed_starts: int = 0
    # Since when the job has needed a pod and had none that works.
    stuck_since_s: float | None = None
    fatal_error: str = ""

    def pod_of(self, slot: str) -> tuple[str, WorkerPod] | None:
        """Find a slot's worker. Names nest: a slot's starts with its pod's, and so its Job's."""
        workers = list(self.workers.items())
        return next((each for each in workers if slot.startswith(f"{each[0]}-")), None)

    @property
    def pending_reason(self) -> PendingReason | None:
        found = (worker.pending_reason for worker in list(self.workers.values()))
        return next(filter(None, found), self.api_error or self.start_error)

    def check_pod(self, worker: WorkerPod, pods: dict[str, Object]) -> bool:
        """Update a worker from its Job's pods. Return whether a pod that had reported has died."""
        if worker.pod:
            worker.pending_reason = None
            # A pod may report before the watch has seen it.
            worker.pod_seen |= worker.pod in pods
            if worker.pod in pods:
                ended = termination_of(pods[worker.pod])
            else:
                ended = DELETED if worker.pod_seen else None
            if time.monotonic() - worker.reported_s > LEASE_S:
                ended = ended or PodTermination(f"was silent for {LEASE_S} s")
            if ended:
                self.broker.lose(f"{worker.pod}-", f"pod {ended.how}", ended.out_of_memory)
            return ended is not None
        for pod in sorted(pods.values(), key=lambda each: each["metadata"]["creationTimestamp"]):
            if ended := termination_of(pod):
                worker.pending_reason = PendingReason(f"a pod {ended.how}")
            else:
                worker.pending_reason = pending_reason_of(pod) or (
                    worker.pending_reason if len(pods) > 1 else None
                )
        return False
