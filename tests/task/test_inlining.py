"""A generator whose `yield`s are compiled away must behave as it did with them."""

import re
import runpy
from collections import namedtuple
from types import FunctionType

import pytest
from support import job_file, listed, pairs_of, write

import mapmill as mr
from mapmill.task.collector import Collector

COUNT = 3000
Pair = namedtuple("Pair", "key value")


@pytest.fixture(autouse=True)
def numbers():
    write("in.txt", "".join(f"{number}\n" for number in range(COUNT)))


def run(job):
    return pairs_of(job, "in.txt", buffer_bytes=1 << 16)


def directly(mapper):
    mapper = mapper() if isinstance(mapper, type) else mapper
    return [repr(tuple(pair)) for number in range(COUNT) for pair in mapper("in.txt", str(number))]


def with_closure():
    calls = 0

    def closure(source, line, step=2, *, tag="t"):
        nonlocal calls
        calls += step
        yield tag + line, (calls, [n for n in range(2) if line][1])

    return closure


class Base:
    def word(self, line):
        return f"w{line}"


class Methods(Base):
    def __init__(self):
        self.__calls = 0

    def __call__(self, source, line):
        self.__calls += 1
        yield super().word(line), self.__calls


def delegating(source, line):
    def inner():
        yield line, 2

    yield from inner()
    if line.endswith("7"):
        return "ignored"
    yield from [(line, 3), Pair(line, 4)]


def changing_shape(source, line):
    number = int(line)
    yield line, 1
    if number > COUNT / 2:
        yield (number, None), True
        yield line * 100, 1.0
        yield (*[line], 2**70)


def changing_length(source, line):
    value = (line,) * (2 if int(line) < COUNT / 2 else 1 + int(line) % 3)
    yield line, value


def naming(source, line):
    class Local:
        pass

    yield Local.__qualname__, (lambda: 0).__qualname__


def literal_or_not(source, line):
    yield line, int(bool(line))
    yield line, True if line == "2900" else 1
    yield line, 1


def mutating(source, line):
    items = [line]
    yield line, items
    items.append(0)
    yield line, items


def shadowing(source, line):
    type, len, tuple, str, room, p = line, 1, 2, 3, 4, 5
    yield type, (len + tuple + str, room + p)


def looping(source, line):
    for digit in line:
        if digit == "3":
            continue
        yield digit, 1
        if digit == "5":
            break
    else:
        yield line, 1


def in_order(source, line):
    items = [line, line + "!"]
    yield items.pop(), (items.pop(), len(items))


def huge_record(source, line):
    for number in range(50_000 if line == "2900" else 1):
        yield line, number + 1000


def catching(source, line):
    try:
        yield line, 1
    except Exception:
        yield "caught", 1


def receiving(source, line):
    given = yield line, 1
    yield line, 1 if given is None else 2


def looking_at_its_frame(source, line):
    yield line, len(locals())


class Text(str):
    def __str__(self):
        return "not its plain value"

    def split(self, *_):
        return [self, 1]


def whole_lists(source, line):
    number, word = int(line), "none"
    late = {2900: ["a", 1.5], 2901: ["a\0b", "\udc80", "é" * 500], 2902: ["x"] * 5000, 2903: "ab"}
    for word in late.get(number, [line, "w"][: number % 3]):
        yield word, (number, 1)
    yield word, (-1, 1)


def split_lines(source, line):
    value = [line] if line == "2900" else int(line)
    for word in (b"a b" if line == "2901" else f" {line}\xa0x ").split():
        yield word, value


def finding(source, line):
    for word in re.findall({"2900": "(.)(.)", "2901": "x"}.get(line, "[0-4]"), line):
        yield word, 1
    for word in re.compile(b"." if line == "2902" else ".").findall(ODD_TEXT.get(line, line)):
        yield word, 1


ODD_TEXT = {"2902": b"ab", "2903": Text("a")}


def mutable_for_each(source, line):
    items = [line]
    for word in [line, "w"]:
        yield word, items


def depending_on_the_key(source, line):
    for word in [line, "w"]:
        yield word, word


def unset_without_words(source, line):
    if words := [line][: int(line) % 2]:
        value = int(line)
    for word in words:
        yield word, value


def returning(source, line):
    if line.endswith("3"):
        return
    line += "!"
    source += "?"
    yield line, source


def returning_from_a_loop(source, line):
    for digit in line:
        if digit == "3":
            return
        yield digit, 1
    yield line, 1


def with_late_closures(source, line):
    KEPT.append(lambda: line)
    yield line, KEPT[-2]() if line != "0" else ""


KEPT = []
INLINED = [delegating, changing_shape, changing_length, literal_or_not, naming, shadowing]
INLINED += [looping, in_order, huge_record, whole_lists, split_lines, mutable_for_each]
INLINED += [depending_on_the_key, unset_without_words, returning, returning_from_a_loop]
INLINED += [with_late_closures, finding]


@pytest.mark.parametrize("mapper", [*INLINED, Methods], ids=lambda each: each.__name__)
def test_the_same_pairs(mapper, fed):
    assert list(map(repr, run(mr.Step(mapper)))) == directly(mapper)
    assert fed


def test_closures_and_defaults_are_the_users(fed):
    assert list(map(repr, run(mr.Step(with_closure())))) == directly(with_closure())
    assert fed == {"closure"}


def test_a_value_is_taken_as_it_is_when_yielded(fed):
    assert run(mr.Step(mutating))[-2:] == [("2999", ["2999"]), ("2999", ["2999", 0])]
    assert fed == {"mutating"}


def test_a_key_of_a_subclass_counts_as_its_plain_value(fed):
    def mapper(source, line):
        for word in (Text(line) if line == "2900" else line).split():
            yield word, 1
        for word in [Text(line)] if line != "2950" else ["\udc80"]:
            yield word, 1

    keys = [key for key, _ in run(mr.Step(mapper))]
    assert set(map(type, keys)) == {str, int}
    assert list(map(repr, keys[2 * 2900 :][:5])) == ["'2900'", "1", "'2900'", "'2901'", "'2901'"]
    assert fed == {"mapper"}


@pytest.mark.parametrize("box", [str, lambda text: [text]], ids=["text", "pickled"])
def test_a_large_value_for_many_keys_stays_in_small_batches(box, fed, monkeypatch):
    def mapper(source, line):
        value = box("x" * (10_000 if line == "2900" else 200))
        for word in ["w"] * (1000 if line == "2900" else 1):
            yield word, value

    sizes, drain = [], Collector.drain

    def measuring(self):
        sizes.append((pairs := drain(self)).nbytes)
        return pairs

    monkeypatch.setattr(Collector, "drain", measuring)
    assert len(run(mr.Step(mapper))) == COUNT + 999
    assert max(sizes) < 20_000 and fed == {"mapper"}
    assert len(pairs_of(mr.Step(mapper), "in.txt", buffer_bytes=1 << 24)) == COUNT + 999
    assert max(sizes) < 2 << 20


def set_in_a_branch(source, line):
    if line != "2900":
        value = 1
    yield line, value


def set_in_a_loop(source, line):
    for digit in "" if line == "2900" else line:
        value = len(digit)
    yield line, value


def added_to(source, line):
    if line != "2900":
        value = 0
    value += 1
    yield line, 1


def set_as_an_index(source, line):
    if line != "2900":
        at = 0
    items = [1]
    items[at] = 2
    yield line, 1


class Private:
    def __call__(self, source, line):
        if line != "2900":
            __value = 1
        yield line, __value


@pytest.mark.parametrize(
    "mapper", [set_in_a_branch, set_in_a_loop, added_to, set_as_an_index, Private]
)
def test_a_call_never_sees_the_variables_of_the_one_before(mapper, fed):
    with pytest.raises(mr.JobFailed, match="UnboundLocalError") as raised:
        run(mr.Step(mapper))
    assert "in.txt:2901" in str(raised.value) and fed


def test_a_bad_key_in_a_list_names_its_record(fed):
    def mapper(source, line):
        for word in [line, [] if line == "2900" else "w"]:
            yield word, 1

    with pytest.raises(mr.JobFailed, match="not list") as raised:
        run(mr.Step(mapper))
    assert "in.txt:2901" in str(raised.value) and fed


def binding_in_a_default(source, line, _=(LIMIT := 3)):
    yield line, LIMIT


class Proxy:
    """Passes for the function that it wraps, as some decorators' results do."""

    __class__ = FunctionType

    def __getattr__(self, name):
        return getattr(looping, name)

    def __call__(self, source, line):
        return looping(source, line) if int(line) % 2 else ()


def test_python_calls_the_method_of_the_class(fed):
    mapper = Methods()
    mapper.__call__ = looping
    assert list(map(repr, run(mr.Step(mapper)))) == directly(Methods)


@pytest.mark.parametrize(
    "mapper",
    [catching, receiving, looking_at_its_frame, binding_in_a_default, Proxy()],
    ids=["try", "value", "frame", "default", "proxy"],
)
def test_code_that_could_tell_is_left_alone(mapper, fed):
    assert list(map(repr, run(mr.Step(mapper)))) == directly(mapper)
    assert not fed


@pytest.mark.parametrize("edited", ["yield line, 2", "yield line, ("])
def test_an_edited_file_is_not_run(edited, fed):
    code = "def mapper(source, line):\n    {}\n"
    mapper = runpy.run_path(job_file(code.format("yield line, 1"), f"{len(edited)}.py"))["mapper"]
    job_file(code.format(edited), f"{len(edited)}.py")
    assert {value for _, value in run(mr.Step(mapper))} == {1}
    assert not fed


@pytest.mark.parametrize(
    ("late", "said"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: "no pair", "expected (key, value) pairs"),
        (lambda: ([], 1), "list"),
    ],
)
def test_a_late_failure_names_its_record(late, said, fed):
    def mapper(source, line):
        yield late() if line == "2900" else (line, 1)

    with pytest.raises(mr.JobFailed) as raised:
        run(mr.Step(mapper))
    assert said in str(raised.value) and "in.txt:2901" in str(raised.value)
    if said.endswith(("Error", "Iteration")):
        assert 'yield late() if line == "2900"' in raised.value.failure.traceback
    assert fed == {"mapper"}


def test_a_failure_further_on_is_not_the_mappers(fed):
    def partitioner(key, count):
        return 1 // (key != "2900") - 1

    with pytest.raises(mr.JobFailed) as raised:
        run(mr.Step(huge_record, reducer=listed, partitioner=partitioner, reducers=2))
    assert "the partitioner" in str(raised.value) and "the mapper" not in str(raised.value)
    assert "huge_record" in fed
