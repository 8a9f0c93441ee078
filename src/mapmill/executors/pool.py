"""Workers that serve many jobs: each slot is lent to one job at a time, with that job's token."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from mapmill.executors.desk import Desk
from mapmill.executors.pull import FEWEST_PLANNED_WORKERS
from mapmill.scheduling.sharing import STARVED_S, Share, hoarder, must_yield, neediest
from mapmill.spec.pull import LONG_POLL_S

# Longer than the pause between two stages, in which a slot should stay where it is.
_IDLE_S = 0.3


@dataclass
class _Loan:
    since_s: float
    heard_s: float


@dataclass
class _Borrower:
    desk: Desk
    token: str
    share: Share
    loans: dict[str, _Loan] = field(default_factory=dict)


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: dict[str, Future[str]] = {}
        self._borrowers: dict[Desk, _Borrower] = {}
        self._heard_s: dict[str, float] = {}
        # When no user was last starved.
        self._fed_s = 0.0

    def slots(self) -> dict[str, str | None]:
        """Those that are alive, each with the run that it serves."""
        with self._lock:
            since_s = time.monotonic() - 2 * LONG_POLL_S
            self._heard_s = {slot: at_s for slot, at_s in self._heard_s.items() if at_s > since_s}
            runs = {slot: each.desk.run for each in self._borrowers.values() for slot in each.loans}
            return {slot: runs.get(slot) for slot in self._heard_s}

    def planned_slots(self) -> int:
        return max(len(self.slots()), FEWEST_PLANNED_WORKERS)

    def tend(self, desk: Desk) -> str:
        self.balance()
        return "" if self._free or self.slots() else "no worker is connected"

    def enrol(self, desk: Desk, owner: str, token: str, image: str | None) -> None:
        with self._lock:
            # As if it had waited longer than any job that has had its turn.
            self._borrowers[desk] = _Borrower(desk, token, Share(owner, -1 / time.monotonic()))

    def dismiss(self, desk: Desk) -> None:
        with self._lock:
            self._borrowers.pop(desk, None)

    def offer(self, slot: str) -> Future[str]:
        """The token of the job to serve, or nothing once `withdraw` is called."""
        with self._lock:
            for borrower in self._borrowers.values():
                borrower.loans.pop(slot, None)
            self._free[slot] = answer = Future[str]()
            self._heard_s[slot] = time.monotonic()
        self.balance()
        return answer

    def withdraw(self, slot: str, answer: Future[str]) -> None:
        with self._lock:
            if self._free.get(slot) is answer:
                del self._free[slot]
            if not answer.done():
                answer.set_result("")

    def _shares(self, now_s: float) -> dict[Share, _Borrower]:
        for borrower in self._borrowers.values():
            desk, share = borrower.desk, borrower.share
            since_s, parked = now_s - 2 - 3 * desk.beat_s, desk.parked()
            borrower.loans = {
                slot: loan
                for slot, loan in borrower.loans.items()
                if loan.heard_s > since_s or slot in parked
            }
            share.holds = len(borrower.loans)
            share.wants = desk.demand - share.holds
        return {each.share: each for each in self._borrowers.values()}

    def balance(self) -> None:
        with self._lock:
            now_s = time.monotonic()
            shares = self._shares(now_s)
            while self._free and (share := neediest(shares)):
                slot = next(iter(self._free))
                shares[share].loans[slot] = _Loan(now_s, now_s)
                share.holds, share.wants, share.served_s = share.holds + 1, share.wants - 1, now_s
                self._free.pop(slot).set_result(shares[share].token)
            if neediest(shares):
                for borrower in shares.values():
                    for slot, since_s in borrower.desk.parked().items():
                        if now_s - since_s > _IDLE_S:
                            borrower.desk.release(slot)
            if (rich := hoarder(shares)) is None:
                self._fed_s = now_s
            elif now_s - self._fed_s > STARVED_S:
                self._fed_s = now_s
                shares[rich].desk.hand_back_youngest()

    def takes_back(self, desk: Desk, slot: str, between_tasks: bool) -> bool:
        """Called whenever a slot reports to a job."""
        with self._lock:
            now_s, borrower = time.monotonic(), self._borrowers.get(desk)
            if borrower is None or slot not in self._heard_s:
                return False
            loan = borrower.loans.setdefault(slot, _Loan(now_s, now_s))
            loan.heard_s = self._heard_s[slot] = now_s
            if not between_tasks or not must_yield(
                borrower.share, now_s - loan.since_s, self._shares(now_s)
            ):
                return False
            del borrower.loans[slot]
            borrower.share.served_s = now_s
            return True
