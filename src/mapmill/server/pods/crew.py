"""The pods of one job, as far as the server knows them."""

import time
from dataclasses import dataclass, field

from mapmill.executors.desk import TaskBroker
from mapmill.scheduling.scheduler import LEASE_S
from mapmill.scheduling.sharing import JobShare
from mapmill.server.pods.causes import (
    DELETED,
    PendingReason,
    PodTermination,
    death_of,
    pending_reason_of,
)
from mapmill.server.pods.manifests import Object

# Kubernetes Jobs in a row whose pods may all die before they report.
FALSE_STARTS = 2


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
