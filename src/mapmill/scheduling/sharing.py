"""Which job a shared worker's slot serves: equal shares for users, then for each user's jobs.

A slot changes jobs between tasks, unless a user would starve.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

# A change costs a new process, so slots take turns only when someone would else have none.
TURN_S = 5
# After this long with no slot, a user gets one even though a task is lost for it.
STARVED_S = 15


@dataclass(eq=False)
class JobShare:
    """One running job."""

    owner: str
    # When it last got or gave up a slot.
    served_s: float
    holds: int = 0
    # Tasks for which it has no slot.
    wants: int = 0


def _held_by_owner(shares: Collection[JobShare]) -> Counter[str]:
    held = Counter[str]()
    for share in shares:
        held[share.owner] += share.holds
    return held


def next_to_serve(
    shares: Collection[JobShare], other_than: JobShare | None = None
) -> JobShare | None:
    held, served_s = _held_by_owner(shares), dict[str, float]()
    for share in shares:
        served_s[share.owner] = max(served_s.get(share.owner, share.served_s), share.served_s)
    return min(
        (share for share in shares if share.wants > 0 and share is not other_than),
        key=lambda each: (held[each.owner], served_s[each.owner], each.holds, each.served_s),
        default=None,
    )


def must_yield(holder: JobShare, held_for_s: float, shares: Collection[JobShare]) -> bool:
    """Whether a job that still has work gives up a slot that has just finished a task."""
    if (rival := next_to_serve(shares, holder)) is None:
        return False
    ours, theirs = holder.holds, rival.holds
    if rival.owner != holder.owner:
        held = _held_by_owner(shares)
        ours, theirs = held[holder.owner], held[rival.owner]
    return ours - theirs > 1 or (not theirs and held_for_s >= TURN_S)


def job_to_preempt(shares: Collection[JobShare]) -> JobShare | None:
    """The job that must give up a running task, for a user who has no slot."""
    held, needy = _held_by_owner(shares), next_to_serve(shares)
    richest = max(shares, key=lambda each: (held[each.owner], each.holds), default=None)
    return (
        richest if needy and richest and not held[needy.owner] and held[richest.owner] > 1 else None
    )
