"""Where the runner's thread and the web server's meet: tasks one way, events the other."""

import queue
import threading
import time
from collections import deque
from concurrent.futures import Future

from mapmill.executors.grants import Grant
from mapmill.spec.events import BlockCut, Event, HandedBack, Progressed
from mapmill.spec.pull import Orders, Report, State

# Beats are as frequent as this many a second allows, since they also carry progress and stops.
_BEATS_PER_S = 100
_SHORTEST_BEAT_S, _LONGEST_BEAT_S = 1, 10


class Desk:
    def __init__(self) -> None:
        self.run = ""
        # None only wakes the runner.
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.slots_by_worker: dict[str, int] = {}
        self.by_ticket: dict[str, Grant] = {}
        self._lock = threading.Lock()
        self._state: State = "running"
        self._message = ""
        self._claims: dict[str, Future[Orders]] = {}
        self._offers: deque[Grant] = deque()
        self._by_slot: dict[str, Grant] = {}
        self._by_attempt: dict[str, Grant] = {}
        # Slots that may not know yet that the run is over, with when each was last heard.
        self._untold: dict[str, float] = {}

    @property
    def beat_s(self) -> float:
        return min(max(len(self._untold) / _BEATS_PER_S, _SHORTEST_BEAT_S), _LONGEST_BEAT_S)

    def has_room(self) -> bool:
        return bool(self._claims)

    def offer(self, grant: Grant) -> None:
        with self._lock:
            self._by_attempt[grant.task.attempt] = self.by_ticket[grant.ticket] = grant
            self._offers.append(grant)
            self._match()

    def _match(self) -> None:
        while self._offers and self._claims:
            if (grant := self._offers.popleft()).revoked:
                continue
            slot = next(iter(self._claims))
            self._by_slot[slot] = grant
            orders = Orders("running", task=grant.task, ticket=grant.ticket, beat_s=self.beat_s)
            self._claims.pop(slot).set_result(orders)

    def revoke(self, attempt: str) -> None:
        if grant := self._by_attempt.pop(attempt, None):
            del self.by_ticket[grant.ticket]
            grant.revoke()

    def revoke_all(self) -> None:
        for attempt in list(self._by_attempt):
            self.revoke(attempt)

    def _pass_on(self, grant: Grant, events: list[Event]) -> None:
        for event in events:
            if event.attempt == grant.task.attempt and not grant.revoked:
                self.events.put(event := grant.vetted(event))
                if not isinstance(event, Progressed | BlockCut):
                    self.revoke(event.attempt)

    def hear(self, report: Report) -> Future[Orders]:
        """The answer, which for a claim waits until there is a task or `withdraw` is called."""
        answer: Future[Orders] = Future()
        if report.run != self.run:
            answer.set_result(Orders("replaced"))
            return answer
        if grant := self._by_slot.get(report.slot):
            # A slot that claims holds nothing, so an attempt still in its name never reached it.
            unheld = [HandedBack(grant.task.attempt)] * report.claim
            self._pass_on(grant, [*report.events, *unheld])
        with self._lock:
            self._untold[report.slot] = time.monotonic()
            if self._state != "running":
                self._tell(report.slot, answer)
            elif report.claim:
                self._withdraw(report.slot)
                self._by_slot.pop(report.slot, None)
                self._claims[report.slot] = answer
                self._match()
                self.events.put(None)
            else:
                answer.set_result(
                    Orders("running", drop=not grant or grant.revoked, beat_s=self.beat_s)
                )
        return answer

    def _withdraw(self, slot: str) -> None:
        if claim := self._claims.pop(slot, None):
            claim.set_result(Orders("running"))

    def withdraw(self, slot: str, claim: Future[Orders]) -> None:
        with self._lock:
            if self._claims.get(slot) is claim:
                self._withdraw(slot)

    def _tell(self, slot: str, answer: Future[Orders]) -> None:
        self._untold.pop(slot, None)
        answer.set_result(Orders(self._state, self._message))

    def conclude(self, state: State, message: str) -> None:
        with self._lock:
            self._state, self._message = state, message
            while self._claims:
                self._tell(*self._claims.popitem())

    def all_told(self) -> bool:
        with self._lock:
            return all(
                time.monotonic() - heard_s > 2 * self.beat_s for heard_s in self._untold.values()
            )
