import random
from itertools import islice

import pytest

from mapmill.storage.retry import backoff, retry


def pauses_of(tries):
    pauses = []
    list(islice(backoff(1, 8, sleep=pauses.append), tries))
    return pauses


def test_pauses_grow_up_to_the_longest_and_differ_between_callers():
    callers = [pauses_of(7) for _ in range(200)]
    for full, pauses in zip([1, 2, 4, 8, 8, 8], zip(*callers, strict=True), strict=True):
        assert full / 2 <= min(pauses) < 0.6 * full
        assert 0.9 * full < max(pauses) <= full


def test_jitter_neither_follows_nor_moves_a_seeded_generator():
    random.seed(1)
    state, first = random.getstate(), pauses_of(4)
    assert random.getstate() == state
    assert pauses_of(4) != first


def test_the_last_error_is_raised_when_a_pause_would_pass_the_deadline(monkeypatch):
    pauses, calls = [], []
    monkeypatch.setattr("mapmill.storage.retry.time.monotonic", lambda: sum(pauses))

    def fail():
        calls.append(None)
        raise OSError(len(calls))

    with pytest.raises(OSError) as caught:
        retry(fail, OSError, backoff(1, 2, patience_s=60, sleep=pauses.append))
    assert 58 < sum(pauses) <= 60
    assert caught.value.args == (len(pauses) + 1,)


def test_a_result_or_another_error_ends_the_retries():
    pauses, answers = [], iter(["", "", "7"])
    assert retry(lambda: int(next(answers)), ValueError, backoff(1, 1, sleep=pauses.append)) == 7
    with pytest.raises(ZeroDivisionError):
        retry(lambda: 1 / 0, ValueError, backoff(1, 1, sleep=pauses.append))
    assert len(pauses) == 2
