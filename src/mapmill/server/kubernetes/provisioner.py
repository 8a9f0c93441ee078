"""Keep as many pods for each job as its work needs and its user may have."""

import secrets
import time
from collections import defaultdict
from collections.abc import Container
from math import ceil

from mapmill.cluster.broker import TaskBroker
from mapmill.cluster.fair_share import JobShare, must_yield, next_to_serve
from mapmill.server.background import PeriodicTask
from mapmill.server.kubernetes import manifests, pod_state
from mapmill.server.kubernetes.api import ApiFailed, KubernetesApi
from mapmill.server.kubernetes.manifests import JOB_LABEL, SERVER_LABEL, Object
from mapmill.server.kubernetes.pod_state import FALSE_STARTS, PodGroup, WorkerPod
from mapmill.server.settings import PodSettings
from mapmill.spec.errors import JobFailed
from mapmill.spec.failure import Failure
from mapmill.spec.units import plural

# A pod takes seconds to start, so it is kept through a lull and has longer turns than a process.
_IDLE_S, _LONGER_TURNS = 20, 12
_UNSEEN_S, _ASK_EVERY_S = 30, 3


class PodProvisioner:
    def __init__(self, settings: PodSettings, server_id: str) -> None:
        self._settings, self._labels = settings, {SERVER_LABEL: server_id}
        self._cluster = KubernetesApi(settings.namespace, f"{SERVER_LABEL}={server_id}")
        self._slots_per_pod = 1 if settings.per_task else settings.cpu
        self._pod_groups: dict[str, PodGroup] = {}
        self._deleted: set[str] = set()
        self._chore = PeriodicTask("pods", 1)

    def start(self, running_jobs: Container[str]) -> None:
        """Pods of other jobs are orphans."""
        self._running_jobs = running_jobs
        self._cluster.watch(self._chore.soon)
        self._chore.start(self._reconcile)

    def planned_slots(self) -> int:
        # With a pod for each task, fewer and larger tasks pay.
        return max(
            self._settings.max_pods * self._slots_per_pod // (4 if self._settings.per_task else 1),
            1,
        )

    def slots(self) -> dict[str, str | None]:
        pod_groups = list(self._pod_groups.items())
        return {
            h.pod: id
            for id, pod_group in pod_groups
            for h in list(pod_group.worker_pods.values())
            if h.pod
        }

    def enrol(self, broker: TaskBroker, owner: str, token: str, image: str | None) -> None:
        self._pod_groups[broker.run] = PodGroup(
            broker, token, image or self._settings.image, JobShare(owner, 0)
        )

    def dismiss(self, broker: TaskBroker) -> None:
        self._pod_groups.pop(broker.run, None)
        self._chore.soon()

    def tend(self, broker: TaskBroker) -> str:
        pod_group = self._pod_groups[broker.run]
        if pod_group.verdict:
            raise JobFailed(Failure(pod_group.verdict))
        if pending_reason := pod_group.pending_reason:
            return pending_reason.text
        if not pod_group.worker_pods and pod_group.share.wants > 0:
            return f"a user may have {plural(self._settings.max_pods, 'pod')}"
        return ""

    def takes_back(self, broker: TaskBroker, slot: str, between_tasks: bool) -> bool:
        if not (pod_group := self._pod_groups.get(broker.run)) or not (
            found := pod_group.pod_of(slot)
        ):
            return False
        name, worker_pod = found
        worker_pod.heard_s = time.monotonic()
        worker_pod.pod = f"{name}-{slot.removeprefix(f'{name}-').partition('-')[0]}"
        pod_group.false_starts = 0
        if between_tasks and not worker_pod.leaving:
            held_s = (time.monotonic() - worker_pod.since_s) / _LONGER_TURNS
            shares = [each.share for each in self._crews_of(pod_group.share.owner)]
            at_cap = sum(share.holds for share in shares) >= self._settings.max_pods
            if self._settings.per_task or (at_cap and must_yield(pod_group.share, held_s, shares)):
                worker_pod.leaving = True
                pod_group.share.holds, pod_group.share.served_s = (
                    pod_group.share.holds - 1,
                    time.monotonic(),
                )
        return between_tasks and worker_pod.leaving

    def _crews_of(self, owner: str) -> list[PodGroup]:
        return [
            pod_group
            for pod_group in list(self._pod_groups.values())
            if pod_group.share.owner == owner
        ]

    def _reconcile(self) -> None:
        pod_groups = list(self._pod_groups.values())
        jobs, pods, trouble = self._cluster.jobs, self._cluster.pods, self._cluster.trouble
        for pod_group in pod_groups:
            pod_group.outage = pod_state.refusal(trouble) if trouble else None
        if not trouble and jobs is not None and pods is not None:
            self._survey(dict(jobs), dict(pods))
            for owner in {pod_group.share.owner for pod_group in pod_groups}:
                self._staff(self._crews_of(owner))
        self._judge(pod_groups)

    def _survey(self, jobs: dict[str, Object], pods: dict[str, Object]) -> None:
        pods_of = defaultdict[str, dict[str, Object]](dict)
        for name, pod in pods.items():
            pods_of[name.rpartition("-")[0]][name] = pod
        self._deleted &= jobs.keys()
        for name in jobs.keys() - self._deleted:
            id = jobs[name]["metadata"]["labels"].get(JOB_LABEL)
            pod_group = self._pod_groups.get(id)
            try:
                if pod_group:
                    self._look_after(pod_group, jobs[name], pods_of[name])
                elif id not in self._running_jobs:
                    self._delete(name)
            except ApiFailed as error:
                if pod_group:
                    pod_group.outage = pod_state.refusal(str(error))
        for pod_group in list(self._pod_groups.values()):
            for name, worker_pod in list(pod_group.worker_pods.items()):
                if name not in jobs and (
                    worker_pod.seen or time.monotonic() - worker_pod.since_s > _UNSEEN_S
                ):
                    pod_group.examine(pod_group.worker_pods.pop(name), {})

    def _look_after(self, pod_group: PodGroup, job: Object, pods: dict[str, Object]) -> None:
        # One that we do not know is from before a restart, and is adopted.
        worker_pod = pod_group.worker_pods.setdefault(name := job["metadata"]["name"], WorkerPod())
        worker_pod.seen, now_s = True, time.monotonic()
        if pod_group.examine(worker_pod, pods) or pod_state.is_over(job):
            if not worker_pod.pod and worker_pod.pending_reason:
                pod_group.false_starts, pod_group.refusal = (
                    pod_group.false_starts + 1,
                    worker_pod.pending_reason,
                )
            self._delete(name)
            del pod_group.worker_pods[name]
            return
        self._give_secret(pod_group, worker_pod, job)
        if not pods and now_s - max(worker_pod.since_s, worker_pod.asked_s) > _ASK_EVERY_S:
            worker_pod.asked_s, message = now_s, self._cluster.refusal_of(name)
            worker_pod.pending_reason = pod_state.refusal(message) if message else None

    def _give_secret(self, pod_group: PodGroup, worker_pod: WorkerPod, job: Object) -> None:
        if not worker_pod.has_secret:
            self._cluster.create_secret(manifests.secret_of(job, pod_group.token))
            worker_pod.has_secret = True

    def _delete(self, name: str) -> None:
        self._cluster.delete_job(name)
        self._deleted.add(name)

    def _staff(self, pod_groups: list[PodGroup]) -> None:
        """The crews of one user."""
        by_share, now_s = {pod_group.share: pod_group for pod_group in pod_groups}, time.monotonic()
        for share, pod_group in by_share.items():
            share.holds = sum(
                not worker_pod.leaving for worker_pod in pod_group.worker_pods.values()
            )
            share.wants = ceil(pod_group.broker.demand / self._slots_per_pod) - share.holds
            # More of the same would only be hindered too.
            if any(worker_pod.pending_reason for worker_pod in pod_group.worker_pods.values()):
                share.wants = min(share.wants, 0)
        room = self._settings.max_pods - sum(len(pod_group.worker_pods) for pod_group in pod_groups)
        while room > 0 and (needy := next_to_serve(by_share)):
            try:
                self._launch(by_share[needy])
                room, needy.wants = room - 1, needy.wants - 1
                needy.holds, needy.served_s = needy.holds + 1, now_s
            except ApiFailed as error:
                by_share[needy].refusal, needy.wants = pod_state.refusal(str(error)), 0
        for pod_group in pod_groups:
            self._let_go(pod_group, 1 if next_to_serve(by_share, pod_group.share) else _IDLE_S)

    def _launch(self, pod_group: PodGroup) -> None:
        name, labels = (
            f"mapmill-{pod_group.broker.run}-{secrets.token_hex(4)}",
            {JOB_LABEL: pod_group.broker.run},
        )
        job = manifests.job_of(self._settings, name, pod_group.image, self._labels | labels)
        created = self._cluster.create_job(job)
        pod_group.worker_pods[name] = worker_pod = WorkerPod()
        pod_group.refusal = pod_group.refusal if pod_group.false_starts else None
        self._give_secret(pod_group, worker_pod, created)

    def _let_go(self, pod_group: PodGroup, idle_s: float) -> None:
        for slot, since_s in pod_group.broker.parked().items():
            if found := pod_group.pod_of(slot):
                worker_pod = found[1]
                if (
                    not worker_pod.leaving
                    and pod_group.share.wants < 0
                    and time.monotonic() - since_s > idle_s
                ):
                    worker_pod.leaving, pod_group.share.wants = True, pod_group.share.wants + 1
                if worker_pod.leaving:
                    pod_group.broker.release(slot)

    def _judge(self, pod_groups: list[PodGroup]) -> None:
        """Fail the jobs that have waited in vain."""
        now_s, others_work = time.monotonic(), bool(self.slots())
        for pod_group in pod_groups:
            pending_reason = pod_group.pending_reason
            working = any(worker_pod.pod for worker_pod in pod_group.worker_pods.values())
            excused = (
                pending_reason.lack_of_room and others_work
                if pending_reason
                else not pod_group.worker_pods
            )
            pod_group.stuck_s = None if working or excused else pod_group.stuck_s or now_s
            why = pending_reason.text if pending_reason else "its pods do not reach --worker-url"
            if pod_group.stuck_s and now_s - pod_group.stuck_s > self._settings.wait_s:
                pod_group.verdict = f"no pod has started in {self._settings.wait_s:g} s: {why}"
            elif not working and pod_group.false_starts >= FALSE_STARTS:
                pod_group.verdict = f"pods do not start: {why}"
