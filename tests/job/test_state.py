"""Reducers that carry state from key to key are told from those that may be divided."""

import functools
import itertools
import os

import pytest

import mapmill as mr
from mapmill.job.state import may_keep_state

SEEN, RANKS, TOTALS, PRICES = set(), itertools.count(1), {"all": 0}, {"a": 2}
ORDER, next_id = {"keys": ["first"]}, itertools.count().__next__


def first_owner(key, values):
    return [(key, value) for value in values if not (value in SEEN or SEEN.add(value))]


def ranked(key, values):
    yield key, next(RANKS)


def numbered(key, values):
    yield key, next_id()


def running_total(key, values):
    TOTALS["all"] += sum(values)
    yield key, TOTALS["all"]


def previous(key, values):
    ORDER["keys"].append(key)
    yield key, ORDER["keys"][-2]


def by_default(key, values, calls=[0]):  # noqa: B006
    calls[0] += 1
    yield key, calls[0]


def by_attribute(key, values):
    by_attribute.calls = getattr(by_attribute, "calls", 0) + 1
    yield key, by_attribute.calls


def through_helper(key, values):
    yield from running_total(key, values)


def given(totals, key, values):
    totals[0] += 1
    yield key, totals[0]


def closed(totals):
    return lambda key, values: [(key, totals.pop())]


def decorated(function):
    return functools.wraps(function)(lambda *pair: function(*pair))


@mr.once
def model():
    loaded = {}
    loaded["a"] = 1
    return loaded


def looks_up(key, values, scale=2):
    found, counts = [], {}
    for value in values:
        found.append(PRICES[key] * scale * model()["a"])
        counts[value] = PRICES.get(value)
        mr.increment("values")
    os.environ["SEEN"] = "1"
    yield key, found


def recursive(key, values):
    yield from recursive(key[1:], values) if key else ()


@pytest.mark.parametrize(
    "reducer",
    [
        *(first_owner, ranked, numbered, running_total, previous, by_default, by_attribute),
        *(through_helper, functools.partial(given, [0]), closed([1, 2]), decorated(ranked)),
    ],
)
def test_state_is_found(reducer):
    assert may_keep_state(reducer)


@pytest.mark.parametrize(
    "reducer", [looks_up, recursive, decorated(looks_up), functools.partial(looks_up, scale=3)]
)
def test_lookups_and_local_changes_are_not_state(reducer):
    assert not may_keep_state(reducer)
