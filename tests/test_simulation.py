from collections import Counter

import pytest
from simulation import simulate

from mapmill.scheduling import scheduler
from mapmill.scheduling.ledger import Ledger


def simulate_many():
    return sum(map(simulate, range(1000)), Counter())


def test_every_schedule_ends_with_each_record_once_and_exact_counters():
    faults = simulate_many()
    assert len(faults) == 9 and min(faults.values()) > 100


def test_it_catches_keeping_the_reducers_that_read_a_remade_map(monkeypatch):
    def drop_only_that_task(ledger, dropped):
        return [
            ledger._stages[dropped.stage].pop(order)
            for order in list(ledger._stages[dropped.stage])
            if dropped.order in (None, order)
        ]

    monkeypatch.setattr(Ledger, "drop", drop_only_that_task)
    with pytest.raises(AssertionError, match="not each record once"):
        simulate_many()


def test_it_catches_letting_the_loser_of_a_backup_run_on(monkeypatch):
    monkeypatch.setattr(scheduler.Scheduler, "_stop", lambda *_: [])
    with pytest.raises(AssertionError, match="accepted twice"):
        simulate_many()


def test_it_catches_a_lease_that_never_ends(monkeypatch):
    monkeypatch.setattr(scheduler, "LEASE_S", 10**9)
    with pytest.raises(AssertionError, match="does not end"):
        simulate_many()
