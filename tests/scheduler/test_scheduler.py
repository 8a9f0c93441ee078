"""Faults as data: events go in, and effects are compared."""

import pytest

from mapmill.scheduler.planner import Planner, PlanSettings
from mapmill.scheduler.scheduler import Abort, Free, Policy, Scheduler, Stop
from mapmill.scheduler.splits import InputSource, Splitting, default_reducers
from mapmill.spec.blob import Blob
from mapmill.spec.events import BlockWritten, Failed, Finished, Lost, Progressed
from mapmill.spec.failure import Failure, Place
from mapmill.spec.job import InputFile, JobSpec, StepSpec
from mapmill.spec.manifest import decode_listing
from mapmill.spec.tasks import Block, Read, Rechunk, TaskResult, UserCall, WrittenFile
from mapmill.spec.units import GB, KB, MB

COUNTED = TaskResult(counters={"n": 1})


def mapping(name="in", size=10, shuffles=False, **policy):
    """A scheduler at the map stage of a one-step job."""
    settings = PlanSettings("work", Splitting(None, "utf-8"), 2, None, "text", False)
    inputs = [InputFile(name, Blob(name, size))]
    scheduler = Scheduler(lambda: Planner(inputs, settings).plan(), "work", Policy(**policy), "e")
    scheduler.start()
    job = JobSpec((StepSpec(0, "s", shuffles=shuffles),))
    scheduler.handle(Finished(scheduler.claim(0).attempt, TaskResult(job=job, workers=2)), 0)
    return scheduler


def kinds(effects):
    return [type(effect) for effect in effects]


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
        Abort in kinds(scheduler.handle(fault(scheduler.claim(0).attempt), 0)) for fault in faults
    ]
    assert aborts == [False] * (len(faults) - 1) + [True]


def test_late_and_repeated_reports_change_nothing():
    scheduler = mapping()
    first = scheduler.claim(0)
    scheduler.handle(Lost(first.attempt, "died"), 1)
    second = scheduler.claim(1)
    assert scheduler.handle(Finished(first.attempt, COUNTED), 2) == []
    save, publish = scheduler.handle(Finished(second.attempt, COUNTED), 3)
    assert scheduler.handle(Finished(second.attempt, COUNTED), 4) == []
    assert save.entry.attempt == second.attempt and publish.outcome.counters == {"n": 1}
    assert [done.folder for done in publish.outcome.parts] == [second.folder]


def test_thirty_seconds_of_silence_lose_a_remote_attempt_and_nothing_else_does():
    scheduler = mapping(remote=True)
    attempt = scheduler.claim(0).attempt
    for now_s in range(10, 10_000, 10):
        assert scheduler.handle(Progressed(attempt, 0), now_s) == scheduler.tick(now_s + 9) == []
    assert scheduler.tick(10_019) == [] and scheduler.tick(10_020)[0] == Stop(attempt)
    local = mapping()
    local.claim(0)
    assert local.tick(10_000) == [] and local.claim(10_000) is None


def test_a_timeout_fails_the_attempt():
    scheduler = mapping(task_timeout_s=5, max_attempts=1)
    scheduler.claim(0)
    assert scheduler.tick(4) == [] and kinds(scheduler.tick(5)) == [Stop, Free, Abort]


def test_an_attempt_without_progress_gets_one_backup_and_the_first_to_finish_counts():
    scheduler = mapping(remote=True)
    slow = scheduler.claim(0)
    scheduler.handle(Progressed(slow.attempt, 0.5), 5)
    scheduler.tick(14)
    assert scheduler.claim(14) is None
    scheduler.tick(15)
    backup = scheduler.claim(15)
    scheduler.tick(28)
    assert backup.work == slow.work and scheduler.claim(28) is None
    effects = scheduler.handle(Finished(backup.attempt, COUNTED), 29)
    assert effects[1:3] == [Stop(slow.attempt), Free([f"{slow.folder}/"])]
    assert scheduler.handle(Finished(slow.attempt, COUNTED), 29) == []
    assert effects[3].outcome.counters == {"n": 1}


def test_an_attempt_twice_as_slow_as_the_median_gets_a_backup():
    scheduler = mapping(size=100 * MB, remote=True)
    slow, *others = iter(lambda: scheduler.claim(0), None)
    for task in others:
        scheduler.handle(Finished(task.attempt, COUNTED), 8)
    backups = []
    for now_s in (15, 17):
        scheduler.handle(Progressed(slow.attempt, now_s / 100), now_s)
        scheduler.tick(now_s)
        backups.append(scheduler.claim(now_s) is not None)
    assert backups == [False, True]


def test_damaged_map_output_is_remade_with_the_reducers_that_read_it():
    scheduler, wrote = mapping(shuffles=True), TaskResult((WrittenFile("shuffle-0", 9, pairs=1),))
    for tries_left in (2, 1, 0):
        mapper = scheduler.claim(0)
        assert isinstance(mapper.work, Read)
        scheduler.handle(Finished(mapper.attempt, wrote), 0)
        first, second = scheduler.claim(0), scheduler.claim(0)
        scheduler.handle(Finished(first.attempt, COUNTED), 0)
        failure = Failure("corrupt", final=True, damaged=f"{mapper.folder}/shuffle-0")
        assert (Abort in kinds(scheduler.handle(Failed(second.attempt, failure), 0))) == (
            not tries_left
        )


def test_reducers_are_not_sent_to_empty_map_outputs():
    scheduler = mapping(size=128 * KB, shuffles=True)
    empty, full = scheduler.claim(0), scheduler.claim(0)
    scheduler.handle(Finished(empty.attempt, TaskResult((WrittenFile("shuffle-0", 24),))), 0)
    wrote = TaskResult((WrittenFile("shuffle-0", 99, pairs=1),))
    while other := scheduler.claim(0):
        scheduler.handle(Finished(other.attempt, TaskResult((WrittenFile("shuffle-0", 24),))), 0)
    _, manifest = scheduler.handle(Finished(full.attempt, wrote), 0)
    listed = decode_listing(manifest.data, scheduler.claim(0).work.manifest)
    assert listed == [Blob(f"{full.folder}/shuffle-0", 99)]


def test_a_retried_cut_adds_each_block_once():
    scheduler = mapping("in.gz", GB)
    cutter = scheduler.claim(0)
    assert isinstance(cutter.work, Rechunk)
    blocks = [
        Block(number, WrittenFile(f"block-{number}", 5), number + 1, 0.5) for number in range(2)
    ]
    scheduler.handle(BlockWritten(cutter.attempt, blocks[0]), 0)
    scheduler.handle(Lost(cutter.attempt, "died"), 0)
    scheduler.handle(Finished(scheduler.claim(0).attempt, TaskResult(blocks=tuple(blocks))), 0)
    assert [task.work.splits[0].first_line for task in iter(lambda: scheduler.claim(0), None)] == [
        1,
        2,
    ]


def test_the_default_reducer_count_follows_the_size():
    sizes = [0, 3 * MB, 20 * MB, GB, 10 * GB, 1000 * GB]
    assert [default_reducers([InputSource("a", Blob("a", size), "lines")]) for size in sizes] == [
        1,
        1,
        8,
        32,
        256,
        1024,
    ]


def test_splits_grow_to_cap_maps_times_reducers():
    pieces = Splitting(1, "utf-8").task_inputs(
        [InputSource("a", Blob("a", 100 * GB), "lines")], 1000
    )
    assert 3000 < len(pieces) <= 4001


@pytest.mark.parametrize("crashed, deaths", [(True, 2), (False, 10)])
def test_kills_that_may_come_from_outside_do_not_soon_condemn_a_record(crashed, deaths):
    scheduler = mapping(skip_bad_records=1)
    for _ in range(deaths):
        task = scheduler.claim(0)
        assert not task.skip
        scheduler.handle(Lost(task.attempt, "died", False, crashed, UserCall(0, 7), True), 0)
    assert scheduler.claim(0).skip == (UserCall(0, 7),)
