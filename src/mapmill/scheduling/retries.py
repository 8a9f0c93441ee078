"""Whether a task that has gone wrong is tried again."""

from collections import Counter
from dataclasses import dataclass, field

from mapmill.spec.events import Lost
from mapmill.spec.failure import Failure, Place
from mapmill.spec.tasks import UserCall
from mapmill.spec.units import plural

# An attempt that raised has failed, which is usually the code's doing. One whose process died is
# lost, which is usually not.
FAILED_TRIES, _LOST_TRIES = 3, 10
_OUT_OF_MEMORY_TRIES = 2


@dataclass(slots=True)
class RetryState:
    """What has gone wrong with one task. Each method returns why to give up, or None to retry."""

    failures: list[Place | None] = field(default_factory=list)
    losses: int = 0
    out_of_memory: int = 0
    deaths: Counter[UserCall] = field(default_factory=Counter)
    watch: bool = False
    skip: tuple[UserCall, ...] = ()

    def failed(self, failure: Failure, max_attempts: int | None) -> Failure | None:
        same_record = failure.place is not None and failure.place in self.failures
        self.failures.append(failure.place)
        spent = len(self.failures) >= (max_attempts or FAILED_TRIES)
        return failure if failure.final or same_record or spent else None

    def lost(self, event: Lost, max_attempts: int | None) -> Failure | None:
        tries = max_attempts or _LOST_TRIES
        self.losses += 1
        self.out_of_memory += event.out_of_memory
        # Watching is slow, so one death that came from outside is not enough to begin it.
        self.watch |= event.crashed or self.losses >= min(2, tries - 1)
        if event.call and event.skippable and not event.out_of_memory:
            self.deaths[event.call] += 1
            # One crash may be chance, and a kill may well come from outside. Halving a batch
            # loses nothing, so that needs no second opinion.
            proof = min(2, tries) if event.crashed else max(tries, FAILED_TRIES)
            if self.deaths[event.call] >= (1 if event.call.count > 1 else proof):
                self.skip += (event.call,)
                self.losses = 0
                return None
        if self.out_of_memory >= min(_OUT_OF_MEMORY_TRIES, tries):
            message = (
                "the system ran out of memory and killed a worker: lower --memory or --workers, "
                "or hold less in the job's own code"
            )
            return Failure(message, event.place)
        if self.losses < tries:
            return None
        advice = (
            "; a second attempt would name the record" if tries == 1 and not event.place else ""
        )
        return Failure(
            f"a worker {event.how} ({plural(self.losses, 'attempt')}){advice}", event.place
        )
