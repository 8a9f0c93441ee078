"""Keep as many pods for each job as its work needs and its user may have."""

import secrets
import time
from collections import defaultdict
from collections.abc import Container
from math import ceil

from mapmill.executors.desk import Desk
from mapmill.scheduling.sharing import Share, must_yield, neediest
from mapmill.server.chores import Chore
from mapmill.server.pods import causes, manifests
from mapmill.server.pods.cluster import ApiFailed, Cluster
from mapmill.server.pods.crew import FALSE_STARTS, Crew, Hand
from mapmill.server.pods.manifests import JOB_LABEL, SERVER_LABEL, Object
from mapmill.server.settings import PodSettings
from mapmill.spec.errors import JobFailed
from mapmill.spec.failure import Failure
from mapmill.spec.units import plural

# A pod takes seconds to start, so it is kept through a lull and has longer turns than a process.
_IDLE_S, _LONGER_TURNS = 20, 12
_UNSEEN_S, _ASK_EVERY_S = 30, 3


class Launcher:
    def __init__(self, settings: PodSettings, server_id: str) -> None:
        self._settings, self._labels = settings, {SERVER_LABEL: server_id}
        self._cluster = Cluster(settings.namespace, f"{SERVER_LABEL}={server_id}")
        self._slots_per_pod = 1 if settings.per_task else settings.cpu
        self._crews: dict[str, Crew] = {}
        self._deleted: set[str] = set()
        self._chore = Chore("pods", 1)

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
        crews = list(self._crews.items())
        return {h.pod: id for id, crew in crews for h in list(crew.hands.values()) if h.pod}

    def enrol(self, desk: Desk, owner: str, token: str, image: str | None) -> None:
        self._crews[desk.run] = Crew(desk, token, image or self._settings.image, Share(owner, 0))

    def dismiss(self, desk: Desk) -> None:
        self._crews.pop(desk.run, None)
        self._chore.soon()

    def tend(self, desk: Desk) -> str:
        crew = self._crews[desk.run]
        if crew.verdict:
            raise JobFailed(Failure(crew.verdict))
        if hindrance := crew.hindrance:
            return hindrance.text
        if not crew.hands and crew.share.wants > 0:
            return f"a user may have {plural(self._settings.max_pods, 'pod')}"
        return ""

    def takes_back(self, desk: Desk, slot: str, between_tasks: bool) -> bool:
        if not (crew := self._crews.get(desk.run)) or not (found := crew.hand_of(slot)):
            return False
        name, hand = found
        hand.heard_s = time.monotonic()
        hand.pod = f"{name}-{slot.removeprefix(f'{name}-').partition('-')[0]}"
        crew.false_starts = 0
        if between_tasks and not hand.leaving:
            held_s = (time.monotonic() - hand.since_s) / _LONGER_TURNS
            shares = [each.share for each in self._crews_of(crew.share.owner)]
            at_cap = sum(share.holds for share in shares) >= self._settings.max_pods
            if self._settings.per_task or (at_cap and must_yield(crew.share, held_s, shares)):
                hand.leaving = True
                crew.share.holds, crew.share.served_s = crew.share.holds - 1, time.monotonic()
        return between_tasks and hand.leaving

    def _crews_of(self, owner: str) -> list[Crew]:
        return [crew for crew in list(self._crews.values()) if crew.share.owner == owner]

    def _reconcile(self) -> None:
        crews = list(self._crews.values())
        jobs, pods, trouble = self._cluster.jobs, self._cluster.pods, self._cluster.trouble
        for crew in crews:
            crew.outage = causes.refusal(trouble) if trouble else None
        if not trouble and jobs is not None and pods is not None:
            self._survey(dict(jobs), dict(pods))
            for owner in {crew.share.owner for crew in crews}:
                self._staff(self._crews_of(owner))
        self._judge(crews)

    def _survey(self, jobs: dict[str, Object], pods: dict[str, Object]) -> None:
        pods_of = defaultdict[str, dict[str, Object]](dict)
        for name, pod in pods.items():
            pods_of[name.rpartition("-")[0]][name] = pod
        self._deleted &= jobs.keys()
        for name in jobs.keys() - self._deleted:
            id = jobs[name]["metadata"]["labels"].get(JOB_LABEL)
            crew = self._crews.get(id)
            try:
                if crew:
                    self._look_after(crew, jobs[name], pods_of[name])
                elif id not in self._running_jobs:
                    self._delete(name)
            except ApiFailed as error:
                if crew:
                    crew.outage = causes.refusal(str(error))
        for crew in list(self._crews.values()):
            for name, hand in list(crew.hands.items()):
                if name not in jobs and (hand.seen or time.monotonic() - hand.since_s > _UNSEEN_S):
                    crew.examine(crew.hands.pop(name), {})

    def _look_after(self, crew: Crew, job: Object, pods: dict[str, Object]) -> None:
        # One that we do not know is from before a restart, and is adopted.
        hand = crew.hands.setdefault(name := job["metadata"]["name"], Hand())
        hand.seen, now_s = True, time.monotonic()
        if crew.examine(hand, pods) or causes.is_over(job):
            if not hand.pod and hand.hindrance:
                crew.false_starts, crew.refusal = crew.false_starts + 1, hand.hindrance
            self._delete(name)
            del crew.hands[name]
            return
        self._give_secret(crew, hand, job)
        if not pods and now_s - max(hand.since_s, hand.asked_s) > _ASK_EVERY_S:
            hand.asked_s, message = now_s, self._cluster.refusal_of(name)
            hand.hindrance = causes.refusal(message) if message else None

    def _give_secret(self, crew: Crew, hand: Hand, job: Object) -> None:
        if not hand.has_secret:
            self._cluster.create_secret(manifests.secret_of(job, crew.token))
            hand.has_secret = True

    def _delete(self, name: str) -> None:
        self._cluster.delete_job(name)
        self._deleted.add(name)

    def _staff(self, crews: list[Crew]) -> None:
        """The crews of one user."""
        by_share, now_s = {crew.share: crew for crew in crews}, time.monotonic()
        for share, crew in by_share.items():
            share.holds = sum(not hand.leaving for hand in crew.hands.values())
            share.wants = ceil(crew.desk.demand / self._slots_per_pod) - share.holds
            # More of the same would only be hindered too.
            if any(hand.hindrance for hand in crew.hands.values()):
                share.wants = min(share.wants, 0)
        room = self._settings.max_pods - sum(len(crew.hands) for crew in crews)
        while room > 0 and (needy := neediest(by_share)):
            try:
                self._launch(by_share[needy])
                room, needy.wants = room - 1, needy.wants - 1
                needy.holds, needy.served_s = needy.holds + 1, now_s
            except ApiFailed as error:
                by_share[needy].refusal, needy.wants = causes.refusal(str(error)), 0
        for crew in crews:
            self._let_go(crew, 1 if neediest(by_share, crew.share) else _IDLE_S)

    def _launch(self, crew: Crew) -> None:
        name, labels = f"mapmill-{crew.desk.run}-{secrets.token_hex(4)}", {JOB_LABEL: crew.desk.run}
        job = manifests.job_of(self._settings, name, crew.image, self._labels | labels)
        created = self._cluster.create_job(job)
        crew.hands[name] = hand = Hand()
        crew.refusal = crew.refusal if crew.false_starts else None
        self._give_secret(crew, hand, created)

    def _let_go(self, crew: Crew, idle_s: float) -> None:
        for slot, since_s in crew.desk.parked().items():
            if found := crew.hand_of(slot):
                hand = found[1]
                if (
                    not hand.leaving
                    and crew.share.wants < 0
                    and time.monotonic() - since_s > idle_s
                ):
                    hand.leaving, crew.share.wants = True, crew.share.wants + 1
                if hand.leaving:
                    crew.desk.release(slot)

    def _judge(self, crews: list[Crew]) -> None:
        """Fail the jobs that have waited in vain."""
        now_s, others_work = time.monotonic(), bool(self.slots())
        for crew in crews:
            hindrance = crew.hindrance
            working = any(hand.pod for hand in crew.hands.values())
            excused = hindrance.lack_of_room and others_work if hindrance else not crew.hands
            crew.stuck_s = None if working or excused else crew.stuck_s or now_s
            why = hindrance.text if hindrance else "its pods do not reach --worker-url"
            if crew.stuck_s and now_s - crew.stuck_s > self._settings.wait_s:
                crew.verdict = f"no pod has started in {self._settings.wait_s:g} s: {why}"
            elif not working and crew.false_starts >= FALSE_STARTS:
                crew.verdict = f"pods do not start: {why}"
