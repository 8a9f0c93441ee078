"""An object that a call makes ends with that call, at the moment and in the order that Python has."""

import gc
from pathlib import Path

import pytest
from support import listed, pairs_of, write

import mapmill as mr

COUNT = 3000
EVENTS = []
digit = "a global"


class Noted:
    """Its copies note nothing."""

    def __init__(self, name, items=()):
        self.name, self.items = name, items
        EVENTS.append(f"+{name}")

    def __del__(self):
        EVENTS.append(f"-{self.name}")

    def __reduce__(self):
        return str, (self.name,)

    def __iter__(self):
        return each(self.items)

    def split(self):
        return each(self.items)

    def findall(self):
        return [NotedText(item) if len(EVENTS) > COUNT else item for item in self.items]


def each(items):
    for item in items:
        EVENTS.append("next")
        yield item


class NotedText(str):
    def __del__(self):
        EVENTS.append("-text")


@pytest.fixture(autouse=True)
def numbers_and_no_collecting_of_cycles():
    write("in.txt", "".join(f"{number:04}\n" for number in range(COUNT)))
    gc.collect(), gc.disable(), EVENTS.clear()
    yield
    gc.enable()


def in_order(key, value):
    z = Noted("z")
    a, *rest = Noted("a"), Noted("rest")  # noqa: F841
    m = Noted("m")  # noqa: F841
    yield key, len(z.name)


def parameters(key, value):
    kept = key
    value = Noted("value")
    key = Noted("key")
    yield kept, key.name + value.name


def returning_early(key, value):
    first = Noted("first")
    if len(EVENTS) % 3:
        second = Noted("second")  # noqa: F841
        yield key, 1
        return
    for item in [Noted("item")]:
        yield key, len(item.name + first.name)


def returning_from_a_loop(key, value):
    first = Noted("first")
    for item in [Noted("item")]:
        yield key, len(item.name + first.name)
        return


def with_a_comprehension(key, value):
    made = [Noted("made") for digit in "1"]
    yield key, (len(made), digit)


def yielding(key, value):
    yield key, Noted("value")
    EVENTS.append("resumed")


def yielding_a_tuple(key, value):
    pair = key, (1, Noted("inner"))
    last = Noted("last")  # noqa: F841
    yield pair


def yielding_another_shape(key, value):
    yield key, 1 if len(EVENTS) % 100 else Noted("odd")
    EVENTS.append("resumed")


def delegating(key, value):
    yield from Noted("pairs", [(key, 1)])
    yield from [(key, Noted("value"))]
    EVENTS.append("resumed")


def looping_over(key, value):
    for word in Noted("words", [key]):
        yield word, 1
    for word in Noted("text", [key]).split():
        yield word, 1


def finding(key, value):
    for word in Noted("pattern", [key]).findall():
        yield word, 1


def one_value_for_a_list(key, value):
    shared = Noted("shared")
    for word in [key]:
        yield word, shared


def listing_subclasses(key, value):
    EVENTS.append("called")
    for word in [NotedText(key) if len(EVENTS) > COUNT / 2 else key]:
        yield word, 1


def returning_a_list(key, value):
    return [(key, Noted("value"))]


FUNCTIONS = [in_order, parameters, returning_early, returning_from_a_loop, with_a_comprehension]
FUNCTIONS += [yielding, yielding_a_tuple, yielding_another_shape, delegating, looping_over]
FUNCTIONS += [one_value_for_a_list, listing_subclasses, finding, returning_a_list]


def events_of(action):
    EVENTS.clear()
    action()
    return EVENTS.copy()


def plainly(function):
    for number in range(COUNT):
        try:
            for pair in function(f"{number:04}", None):
                del pair
        except ValueError:
            pass


def by_line(source, line):
    return [(line, 1)]


@pytest.mark.parametrize(
    "function, role",
    [
        (function, role)
        for function in FUNCTIONS
        for role in ("mapper", "combiner", "reducer")
        # A combiner that gives a key two pairs is called again.
        if role != "combiner" or function not in (delegating, looping_over)
    ],
)
def test_objects_end_as_in_a_plain_loop(function, role, fed):
    step = mr.Step(**{"mapper": by_line, "reducer": listed, role: function})
    found = events_of(lambda: pairs_of(step, "in.txt", buffer_bytes=1 << 22))
    assert found == events_of(lambda: plainly(function))
    assert function.__name__ in fed or function is returning_a_list


def test_a_skipped_calls_variables_end_before_the_next_call():
    def mapper(source, line):
        first, second = Noted("first"), Noted("second")  # noqa: F841
        if len(EVENTS) % 3:
            raise ValueError
        yield line, 1

    found = events_of(lambda: pairs_of(mr.Step(mapper), "in.txt", skip_bad_records=COUNT))
    assert found == events_of(lambda: plainly(mapper))


def test_a_failed_batchs_variables_end_before_its_halves_are_tried():
    @mr.batch
    def mapper(source, batch):
        held = Noted("held")  # noqa: F841
        if "0005" in batch.column(0).to_pylist():
            raise ValueError

    found = events_of(lambda: pairs_of(mr.Step(mapper), "in.txt", skip_bad_records=1))
    assert len(found) > 20 and found == ["+held", "-held"] * (len(found) // 2)


@pytest.mark.parametrize("role", ["mapper", "combiner", "reducer"])
def test_a_failed_calls_variables_end_before_the_retry(role):
    def function(key, value):
        if Path("log").exists():
            yield "log", Path("log").read_text()
            return
        log = open("log", "w")  # noqa: SIM115
        log.write("flushed")
        raise OSError

    def one_line(source, line):
        yield "log", line

    step = mr.Step(**{"mapper": one_line, "reducer": lambda *pair: [(1, *pair[1])], role: function})
    result = mr.run(step, write("one.txt", "x"), workers=1)
    assert [value for _, value in result.pairs()] == ["flushed"]


@pytest.mark.parametrize("role", ["mapper", "combiner", "reducer"])
def test_an_instance_ends_with_its_attempt(role):
    class Function:
        def __init__(self):
            self.held = Noted("held")

        def __call__(self, key, value):
            yield key, 1

    step = mr.Step(**{"mapper": by_line, "reducer": listed, role: Function})
    found = events_of(lambda: pairs_of(step, "in.txt", split_bytes=8000, reducers=2))
    assert found == ["+held", "-held"] * 2


def test_a_file_left_open_is_written_before_the_next_call(fed):
    def mapper(source, line):
        page = open(f"page-{int(line) // 2}", "w")  # noqa: SIM115
        page.write("new" if int(line) % 2 else "older and longer")
        yield line, 1

    with pytest.warns(ResourceWarning):
        pairs_of(mr.Step(mapper), "in.txt")
    assert {path.read_text() for path in Path().glob("page-*")} == {"new"} and fed
