import collections
import enum
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import key_order, listed, pairs_of, run_inline, write

import mapmill as mr
from mapmill.columns import values
from mapmill.keys.hashing import hash_partitions
from mapmill.keys.sort import distinct, distinct_of_many

Tagged = collections.namedtuple("Tagged", "tag number")


class Colour(enum.IntEnum):
    RED = 1


@pytest.fixture(params=["plain", "combiner", "spill", "combiner and spill"])
def grouped(request):
    """Groups what several files yield."""

    def run(*files, reducer=listed, **step):
        paths = [write(f"in/{at}.txt", f"{at}\n") for at in range(len(files))]
        if "combiner" in request.param and reducer is listed:
            step["combiner"] = lambda key, items: [(key, item) for item in items]
        job = mr.Step(lambda _, line: files[int(line)], reducer=reducer, reducers=3, **step)
        found = pairs_of(job, paths, buffer_bytes=1 if "spill" in request.param else 1 << 22)
        return repr(
            found if step.get("total_order") else sorted(found, key=lambda pair: key_order(pair[0]))
        )

    return run


def test_none_and_tuples_with_none_meet_across_files(grouped):
    files = [[("k", at), (None, at), (("k", None), at)] for at in range(4)]
    assert grouped(*files) == repr([(key, [0, 1, 2, 3]) for key in (None, "k", ("k", None))])


def test_all_nans_are_one_key(grouped):
    assert grouped([(math.nan, 0)], [(3.5, 1)], [(-math.nan, 2)]) == "[(3.5, [1]), (nan, [0, 2])]"


def test_equal_numbers_are_one_key_spelt_as_it_came_first(grouped):
    files = [[(key, at)] for at, key in enumerate([1, 1.0, True, 0.0, -0.0])]
    assert grouped(*files) == "[(0.0, [3, 4]), (1, [0, 1, 2])]"


def test_types_arrive_as_they_were(grouped):
    assert grouped([(("u", 7), {5: (1, 2)})]) == "[(('u', 7), [{5: (1, 2)}])]"
    assert grouped([("k", Tagged("a", 1)), ("k", np.float32(1.5))]) == repr(
        [("k", [Tagged("a", 1), np.float32(1.5)])]
    )


def test_big_integers_do_not_wrap(grouped):
    assert grouped([(2**70, 2**63)], [(2**70, 2**63)], reducer=mr.sum) == repr([(2**70, 2**64)])
    assert grouped([("k", 2**62)] * 4, reducer=mr.sum) == repr([("k", 2**64)])


def test_a_value_is_what_it_was_when_yielded(grouped):
    def growing(box):
        items = [1]
        yield "k", box(items)
        items.append(2)
        yield "k", box(items)

    assert grouped(growing(lambda items: items)) == "[('k', [[1], [1, 2]])]"
    assert grouped(growing(lambda items: (items,))) == "[('k', [([1],), ([1, 2],)])]"


def test_numbers_sort_by_value(grouped):
    found = grouped(*[[(key, 0)] for key in (10, -3, 9, 2.5)], total_order=True)
    assert found == repr([(key, [0]) for key in (-3, 2.5, 9, 10)])


def test_numpy_scalars_and_subclasses_count_as_their_plain_value(grouped):
    keys = [np.int64(1), 1, Colour.RED, np.float32(1), np.str_("a"), "a", Tagged("a", 1), ("a", 1)]
    found = grouped(*[[(key, at)] for at, key in enumerate(keys)])
    assert found == "[(1, [0, 1, 2, 3]), ('a', [4, 5]), (('a', 1), [6, 7])]"


@pytest.mark.parametrize("key", [[1], {"a": 1}, frozenset(), ("a", [1]), 1j, Path("a")], ids=repr)
def test_any_other_key_is_an_error(key):
    with pytest.raises(mr.JobFailed, match="a key must be None, bool, int"):
        mr.test(mr.Step(lambda *_: [(key, 1)], reducer=mr.sum), ["x"])


def test_a_shuffle_of_text_and_number_keys_is_noted():
    mixed = mr.test(mr.Step(lambda _, key: [(key, 1)], reducer=mr.sum), ["42", 42])
    assert "mix number and str" in mixed.summary.notes[0]
    assert mr.test(mr.Step(lambda _, key: [(key, 1)], reducer=mr.sum), [1, 2.5]).summary.notes == []


def test_the_partition_hash_is_the_same_on_every_machine():
    keys = values.encode(["a", 1, 2.5, None, b"a", ("a", 1), 2**70, "x" * 20, "x" * 40])
    assert hash_partitions(keys, 1000).tolist() == [25, 647, 62, 0, 25, 500, 251, 227, 666]


def test_a_keys_partition_does_not_depend_on_its_neighbours():
    keys = ["é" * (size // 2) + "x" * (size % 2) for size in range(70)]
    keys += [b"", b"a" * 33, 1, 1.0, 2**60, None, (), ("a" * 40, 1), "a\0", "\ud800"]
    alone = [hash_partitions(values.encode([key]), 1000)[0] for key in keys]
    for start, end in ((0, 70), (0, 72), (0, len(keys))):
        assert hash_partitions(values.encode(keys[start:end]), 1000).tolist() == alone[start:end]
    assert hash_partitions(values.encode(keys[:70])[9:], 1000).tolist() == alone[9:70]


@pytest.mark.parametrize("partitions", [7, 32])
@pytest.mark.parametrize(
    "key",
    [
        lambda n: n,
        lambda n: n << 20,
        lambda n: n / 1000,
        lambda n: (n % 200, n // 200),
        lambda n: f"u{n:07}",
        lambda n: f"https://host/{n}/index.html",
        lambda n: f"{n % 200:8}{n // 200:8}",
        lambda n: f"{'x' * 50}{n}{'y' * 50}",
    ],
)
def test_regular_keys_spread_evenly(key, partitions):
    found = np.bincount(hash_partitions(values.encode(list(map(key, range(40_000)))), partitions))
    assert len(found) == partitions and found.max() < 1.12 * found.mean()


def test_a_partitioner_chooses_the_part():
    step = mr.Step(
        lambda _, line: [(int(line), None)], partitioner=lambda key, n: key % n, reducers=2
    )
    run_inline(step, write("in.txt", "3\n2\n1\n4\n"), "out")
    assert [Path(f"out/part-0000{at}.txt").read_text() for at in (0, 1)] == ["2\n4\n", "1\n3\n"]


@pytest.mark.parametrize("number", [-1, 2, 0.5, None])
def test_a_partitioner_out_of_range_is_an_error(number):
    with pytest.raises(mr.JobFailed, match="expected a number from 0 to 1"):
        mr.test(mr.Step(partitioner=lambda key, n: number, reducers=2), ["x"])


def test_total_order_spreads_keys_evenly():
    path = write("in.txt", "".join(f"{at * 7919 % 20_000:05}\n" for at in range(20_000)))
    run_inline(
        mr.Step(lambda _, line: [(line, None)], total_order=True),
        path,
        "out",
        reducers=4,
        split_bytes=20_000,
    )
    sizes = [len(part.read_text().split()) for part in sorted(Path("out").glob("part-*"))]
    assert len(sizes) == 4 and all(3500 < size < 6500 for size in sizes)


def test_arrays_come_back_as_they_were(grouped):
    square = np.arange(6.0).reshape(2, 3)
    arrays = [square.astype(kind) for kind in (*"?bBhilLefdgFDO", ">i4", "U3", "M8[s]")]
    arrays += [square.T, square[:, ::2], square[:0], np.array(2.5), np.arange(5000.0)]
    arrays += [np.zeros(2, [("a", int)]), np.ma.masked_less(square, 2)]

    def described(array):
        return type(array), array.dtype, array.shape, array.tolist(), array.flags.writeable

    for array in arrays:
        assert described(pickle.loads(values.dumps(array))) == described(array)
    assert grouped([("k", array) for array in arrays]) == repr([("k", arrays)])


@pytest.mark.parametrize(
    "key_of",
    [lambda n: n - 5, lambda n: "é" * (n % 300) + str(n) * (n % 7 > 0), lambda n: b"", bytes],
    ids=["int", "str", "empty", "bytes"],
)
def test_many_keys_are_numbered_like_a_few(key_of):
    keys = [key_of(n * 7919 % (600 if key_of is bytes else 70_000)) for n in range(120_001)]
    found, codes = distinct_of_many(values.encode(keys)[1:])
    found = values.decode(found)
    assert len(found) == len(set(found))
    assert [found[code] for code in codes] == keys[1:]


ITEMS = [
    ["", "a", "a\0", "\0"],
    [0, 1, -1],
    [0.0, -0.0, math.nan, -math.nan],
    [None],
    [True, 1, 1.0, "1", b"1", None, 2**70, "\ud800", ()],
    [("a", 1), ("a", 1.0), ("b", 1)],
]


@given(st.lists(st.sampled_from(ITEMS), min_size=1, max_size=4), st.randoms())
def test_tuples_are_numbered_as_a_dict_would_number_them(choices, random):
    keys = [tuple(map(random.choice, choices)) for _ in range(random.randint(2, 12))]
    firsts = {}
    for key in keys[1:]:
        firsts.setdefault(key_order(key), key)
    found, codes = distinct(values.encode(keys)[1:])
    assert repr(values.decode(found)) == repr(list(firsts.values()))
    assert codes.tolist() == [list(firsts).index(key_order(key)) for key in keys[1:]]


@pytest.mark.parametrize("first, later", [(1.0, 1), (True, 1.0), ((0, 2.0), (False, 2))])
@pytest.mark.parametrize("buffer_bytes", [1 << 12, 1 << 24])
def test_a_key_is_spelt_as_it_came_first_whatever_the_memory(first, later, buffer_bytes):
    def mapper(_, line):
        yield first if line == "0" else later, "x" * 100

    path = write("in", "".join(f"{n}\n" for n in range(300)))
    pairs = pairs_of(mr.Step(mapper, total_order=True), path, buffer_bytes=buffer_bytes)
    assert [repr(key) for key, _ in pairs] == [repr(first)] * 300
