"""Faults as data: events go in, and effects are compared."""

import pytest

from mapmill.scheduling.plan import Planner, Settings
from mapmill.scheduling.scheduler import Abort, Publish, Scheduler
from mapmill.scheduling.splits import Source, Splitting, default_reducers
from mapmill.spec.blob import Blob
from mapmill.spec.events import BlockCut, Failed, Finished, Lost
from mapmill.spec.failure import Failure, Place
from mapmill.spec.job import InputFile, JobSpec, StepSpec
from mapmill.spec.tasks import Block, Cut, TaskResult, Written
from mapmill.spec.units import GB, MB

COUNTED = TaskResult(counters={"n": 1})


def mapping(name="in", size=10, max_attempts=None):
    """A scheduler at the map stage of a one-step job."""
    settings = Settings("work", Splitting(2, None, "utf-8"), None, None, "text", False)
    plan = Planner([InputFile(name, Blob(name, size))], settings).plan()
    scheduler = Scheduler(plan, "work", max_attempts, 0)
    scheduler.handle(
        Finished(scheduler.claim().attempt, TaskResult(job=JobSpec((StepSpec(0, "s"),))))
    )
    return scheduler


def raised(line, final=False):
    return lambda attempt: Failed(attempt, Failure("boom", Place("x", "in", line), final=final))


def died(out_of_memory=False):
    return lambda attempt: Lost(attempt, "died", out_of_memory)


FAULTS = {  # name: (--max-attempts, the faults after the last of which the job is given up)
    "raises three times": (None, [raised(1), raised(2), raised(3)]),
    "raises twice on one record": (None, [raised(1), raised(1)]),
    "cannot be helped": (None, [raised(1, final=True)]),
    "dies ten times": (None, [died()] * 10),
    "deaths do not use up failures": (None, [*[died()] * 9, raised(1), raised(2), raised(3)]),
    "runs out of memory twice": (None, [died(True), died(), died(True)]),
    "one attempt allowed": (1, [died()]),
    "five attempts allowed": (5, [raised(line) for line in range(5)]),
}


@pytest.mark.parametrize("max_attempts, faults", FAULTS.values(), ids=list(FAULTS))
def test_a_task_is_given_up_exactly_when_its_tries_are_spent(max_attempts, faults):
    scheduler = mapping(max_attempts=max_attempts)
    aborts = [
        any(
            isinstance(effect, Abort)
            for effect in scheduler.handle(fault(scheduler.claim().attempt))
        )
        for fault in faults
    ]
    assert aborts == [False] * (len(faults) - 1) + [True]


def test_late_and_repeated_reports_change_nothing():
    scheduler = mapping()
    first = scheduler.claim()
    scheduler.handle(Lost(first.attempt, "died"))
    second = scheduler.claim()
    assert scheduler.handle(Finished(first.attempt, COUNTED)) == []
    [publish] = scheduler.handle(Finished(second.attempt, COUNTED))
    assert scheduler.handle(Finished(second.attempt, COUNTED)) == []
    assert isinstance(publish, Publish) and publish.outcome.counters == {"n": 1}
    assert [done.folder for done in publish.outcome.parts] == [second.folder]


def test_a_retried_cut_adds_each_block_once():
    scheduler = mapping("in.gz", GB)
    cutter = scheduler.claim()
    assert isinstance(cutter.work, Cut)
    blocks = [Block(number, Written(f"block-{number}", 5), number + 1, 0.5) for number in range(2)]
    scheduler.handle(BlockCut(cutter.attempt, blocks[0]))
    scheduler.handle(Lost(cutter.attempt, "died"))
    again = scheduler.claim()
    for block in blocks:
        scheduler.handle(BlockCut(again.attempt, block))
    assert [task.work.splits[0].first_line for task in iter(scheduler.claim, None)] == [1, 2]


def test_the_default_reducer_count_follows_the_size():
    sizes = [0, 3 * MB, 20 * MB, GB, 10 * GB, 1000 * GB]
    assert [default_reducers([Source("a", Blob("a", size), "lines")]) for size in sizes] == [
        1,
        1,
        5,
        32,
        160,
        1024,
    ]


def test_splits_grow_to_cap_maps_times_reducers():
    pieces = Splitting(2, 1, "utf-8").pieces([Source("a", Blob("a", 100 * GB), "lines")], 1000)
    assert 3000 < len(pieces) <= 4001
