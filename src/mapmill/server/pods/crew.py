"""The pods of one job, as far as the server knows them."""

import time
from dataclasses import dataclass, field

from mapmill.executors.desk import Desk
from mapmill.scheduling.scheduler import LEASE_S
from mapmill.scheduling.sharing import Share
from mapmill.server.pods.causes import DELETED, Death, Hindrance, death_of, hindrance_of
from mapmill.server.pods.manifests import Object

# Kubernetes Jobs in a row whose pods may all die before they report.
FALSE_STARTS = 2


@dataclass
class Hand:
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
    hindrance: Hindrance | None = None
    asked_s: float = 0


@dataclass
class Crew:
    desk: Desk
    token: str
    image: str
    share: Share
    hands: dict[str, Hand] = field(default_factory=dict)
    refusal: Hindrance | None = None
    # What has gone wrong with the API in the latest round.
    outage: Hindrance | None = None
    false_starts: int = 0
    # Since when no pod has worked for it, although one should.
    stuck_s: float | None = None
    verdict: str = ""

    def hand_of(self, slot: str) -> tuple[str, Hand] | None:
        """A slot's name begins with its pod's, and that with its Job's."""
        return next(
            (each for each in list(self.hands.items()) if slot.startswith(f"{each[0]}-")), None
        )

    @property
    def hindrance(self) -> Hindrance | None:
        found = (hand.hindrance for hand in list(self.hands.values()))
        return next(filter(None, found), self.outage or self.refusal)

    def examine(self, hand: Hand, pods: dict[str, Object]) -> bool:
        """Whether its working pod has died. The pods are its own."""
        if hand.pod:
            hand.hindrance = None
            # A pod may report before the watch has brought it.
            hand.pod_seen |= hand.pod in pods
            death = (
                death_of(pods[hand.pod]) if hand.pod in pods else DELETED if hand.pod_seen else None
            )
            if time.monotonic() - hand.heard_s > LEASE_S:
                death = death or Death(f"was silent for {LEASE_S} s")
            if death:
                self.desk.lose(f"{hand.pod}-", f"pod {death.how}", death.out_of_memory)
            return death is not None
        for pod in sorted(pods.values(), key=lambda each: each["metadata"]["creationTimestamp"]):
            if death := death_of(pod):
                hand.hindrance = Hindrance(f"a pod {death.how}")
            else:
                hand.hindrance = hindrance_of(pod) or (hand.hindrance if len(pods) > 1 else None)
        return False
