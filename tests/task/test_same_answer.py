"""Whole runs against the in-memory MapReduce. Comparing reprs tells 1 from 1.0 and True."""

import math
import random
from dataclasses import dataclass
from itertools import islice, pairwise
from types import FunctionType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import STYLES, mapper_of
from support import key_order, listed, pairs_of, reference, write

import mapmill as mr
from mapmill.columns import values
from mapmill.task import calls
from mapmill.task.collector import Collector


@dataclass(frozen=True)
class Point:
    x: int


EDGES = [0, 1, True, False, 1.0, -0.0, math.nan, math.inf, 2**53, 2**53 + 1, float(2**53)]
EDGES += [2**63 - 1, 2**63, float(2**63), -(2**63), -(2**63) - 1, 2**70, float(2**70), 10**400]
EDGES += ["", "\0", "a", "a\0", "a\0b", "é", "\ud800", "\U0001f600", "x" * 300, b"", b"\xff", b"a"]
scalars = st.one_of(
    st.sampled_from([None, *EDGES]),
    st.integers(),
    st.floats(),
    st.text(max_size=4),
    st.binary(max_size=3),
)
any_keys = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=5)
key_kinds = st.sampled_from(
    [
        any_keys,
        st.text("abc", max_size=3),
        st.integers(-5, 5),
        st.tuples(st.text("ab", max_size=1), st.integers(0, 2)),
    ]
)
any_values = st.recursive(
    scalars | st.builds(Point, st.integers()),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.integers(), inner, max_size=2)
    ),
    max_leaves=5,
)
value_kinds = st.sampled_from(
    [any_values, st.just(1), st.integers(), st.tuples(st.text(), st.floats())]
)
layouts = st.fixed_dictionaries(
    {
        "style": st.sampled_from(STYLES),
        "split_bytes": st.sampled_from([None, 7, 40, 200]),
        "reducers": st.sampled_from([None, 2, 3, 7]),
        "buffer_bytes": st.sampled_from([1, 300, 3000, 1 << 22]),
    }
)


@st.composite
def datasets(draw, values=None):
    keys = draw(st.lists(draw(key_kinds), min_size=1, max_size=12))
    items = draw(st.lists(draw(value_kinds) if values is None else values, min_size=1, max_size=12))
    choose = draw(st.randoms(use_true_random=True)).choice
    return [(choose(keys), choose(items)) for _ in range(draw(st.sampled_from([0, 3, 30, 150])))]


def replay(pairs, style="looped"):
    """An input file, and a mapper that turns it into these pairs."""
    path = write("in.txt", "".join(f"{at}\n" for at in range(len(pairs))))
    return path, mapper_of(pairs, style)


def run(pairs, layout, **step):
    """Generators are rewritten after one call, as they otherwise are after thousands."""
    layout = dict(layout)
    style, rewritten, feed = layout.pop("style", "looped"), set(), Collector.feed
    path, mapper = replay(pairs, style)

    def generate(self, keys, *rest):
        if not self._collector.knows_shape:
            generate_as_usual(self, islice(keys, 1), *rest)
            self.flush()
        generate_as_usual(self, keys, *rest)

    def noting(self, inlined, *rest):
        loops = type(inlined.run) is FunctionType
        rewritten.add((getattr(inlined.run, "args", [inlined.run])[0].__name__, loops))
        return feed(self, inlined, *rest)

    generate_as_usual = calls.FunctionRunner._generate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls.FunctionRunner, "_generate", generate)
        patch.setattr(Collector, "feed", noting)
        found = pairs_of(mr.Step(mapper, **step), path, **layout)
    # The engine starts with the shape (None, None), so such pairs teach it none.
    if style != "returning" and any(key is not None for key, _ in pairs[:1]):
        assert (style, style != "called") in rewritten
    return found


def by_key(pairs):
    return sorted(pairs, key=lambda pair: key_order(pair[0]))


@given(datasets(), layouts)
def test_groups_have_the_first_spelling_and_values_in_input_order(pairs, layout):
    assert repr(by_key(run(pairs, layout, reducer=listed))) == repr(reference(pairs, listed))


@pytest.mark.slow
@given(datasets(), layouts, st.booleans())
def test_total_order_holds_across_parts(pairs, layout, descending):
    found = run(pairs, layout, reducer=listed, total_order=True, descending=descending)
    assert repr(found) == repr(reference(pairs, listed, descending))


@given(datasets(), layouts)
def test_a_step_without_a_shuffle_keeps_input_order(pairs, layout):
    assert repr(run(pairs, layout)) == repr(pairs)


@given(datasets(), layouts, st.booleans())
def test_a_combiner_changes_nothing(pairs, layout, total_order):
    def concatenate(key, lists):
        yield key, [item for each in lists for item in each]

    boxed = [(key, [value]) for key, value in pairs]
    found = run(boxed, layout, combiner=concatenate, reducer=concatenate, total_order=total_order)
    assert repr(by_key(found)) == repr(reference(pairs, listed))


PLAIN = {
    mr.sum: lambda values: [sum(values)],
    mr.count: lambda values: [len(values)],
    mr.min: lambda values: [min(values)],
    mr.max: lambda values: [max(values)],
    mr.mean: lambda values: [sum(values) / len(values)],
    mr.distinct: lambda values: list(dict.fromkeys(values)),
    mr.top(3): lambda values: sorted(values, reverse=True)[:3],
}
# Eighths add up exactly, in any order.
eighths = st.integers(-80, 80).map(lambda count: count / 8)
numbers = st.sampled_from(
    [
        st.integers(-9, 9),
        st.integers(-(2**63), 2**64),
        eighths,
        st.booleans(),
        eighths | st.integers(-9, 9),
    ]
)


@pytest.mark.slow
@pytest.mark.parametrize("builtin", PLAIN, ids=repr)
@settings(max_examples=settings.default.max_examples // 2)
@given(numbers.flatmap(datasets), layouts)
def test_builtins_give_what_plain_python_does(builtin, pairs, layout):
    expected = reference(
        pairs, lambda key, values: [(key, v) for v in PLAIN[builtin](list(values))]
    )
    assert repr(by_key(run(pairs, layout, reducer=builtin))) == repr(expected)


@pytest.mark.slow
@pytest.mark.parametrize("builtin", [mr.min, mr.max], ids=repr)
@given(datasets(st.sampled_from([math.nan, 0.0, -0.0, 1.0, -1.0])), layouts)
def test_min_and_max_follow_python_on_nan_and_signed_zero(builtin, pairs, layout):
    expected = reference(pairs, lambda key, values: [(key, *PLAIN[builtin](values))])
    assert repr(by_key(run(pairs, layout, reducer=builtin))) == repr(expected)


@given(datasets(st.tuples(st.integers(0, 3), st.integers())), layouts, st.booleans())
def test_sort_values_is_stable(pairs, layout, whole):
    order = None if whole else (lambda value: -value[0])
    expected = reference(pairs, lambda key, values: [(key, sorted(values, key=order))])
    found = run(pairs, layout, reducer=listed, sort_values=order or True)
    assert repr(by_key(found)) == repr(expected)


@settings(max_examples=6)
@given(datasets(), st.sampled_from(["2KB", "1GB"]), st.sampled_from([20, None]), st.integers(1, 4))
def test_worker_processes_give_the_same_answer(pairs, memory, split_size, reducers):
    pairs = [(key, repr(value)) for key, value in pairs]
    path, mapper = replay(pairs)
    step = mr.Step(mapper, reducer=lambda key, values: [(key, list(values))])
    result = mr.run(step, path, memory=memory, split_size=split_size, reducers=reducers)
    assert repr(by_key(result.pairs())) == repr(reference(pairs, listed))


@pytest.mark.slow
@pytest.mark.parametrize("step", [{"sort_values": True}, {"reducer": mr.distinct}], ids=str)
def test_one_key_far_larger_than_the_buffer_is_merged_in_several_passes(step):
    values = [at * 7919 % 3001 for at in range(6000)]
    found = run([("hot", value) for value in values], {"buffer_bytes": 4000}, **step)
    expected = sorted(values) if "sort_values" in step else list(dict.fromkeys(values))
    assert [value for _, value in found] == expected


def test_pairs_that_change_shape_midway_keep_their_order_and_types():
    shapes = [
        lambda n: ("k", 1),
        lambda n: ("k" * 200, n),
        lambda n: (n, (n, "v")),
        lambda n: ((n, None), [n]),
    ]
    pairs = [shapes[n // 5000 if n % 97 else 3 - n // 5000](n) for n in range(20_000)]
    assert repr(run(pairs, {})) == repr(pairs)


KEYS_AT_SCALE = {
    "integers": lambda n: n - 500,
    "wide integers": lambda n: (n - 500) * 2**47,
    "fixed width": lambda n: f"u{n:07}",
    "text": lambda n: "é" * (n % 23) + str(n),
    "mixed": lambda n: [n // 4, float(n // 4), str(n), (n, None)][n % 4],
}


@pytest.mark.slow
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("distinct", [1000, 30_000])
@pytest.mark.parametrize("kind", KEYS_AT_SCALE)
def test_enough_pairs_to_be_dealt_out_or_sampled(kind, distinct, descending):
    numbers = random.Random(1).choices(range(distinct), k=40_000)
    pairs = [(KEYS_AT_SCALE[kind](n), at) for at, n in enumerate(numbers)]
    step = mr.Step(lambda *_: pairs, reducer=listed, descending=descending, reducers=2)
    found = pairs_of(step, write("in.txt", "x"), buffer_bytes=1 << 20)
    assert repr(by_key(found)) == repr(reference(pairs, listed))
    order = [key_order(key) for key, _ in found][:: -1 if descending else 1]
    assert sum(later < earlier for earlier, later in pairwise(order)) <= 1


@given(st.lists(st.text("ab\0é", max_size=2) | st.just("long enough to be joined"), min_size=1))
def test_strings_come_back_from_their_column(strings):
    assert values.decode(values.encode(strings)) == strings
