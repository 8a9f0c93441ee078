"""Graphs of steps, side steps and loops."""

import os

import pytest
from support import listed, pairs_of, run_inline, write

import mapmill as mr


def words(source, line):
    return [(word, 1) for word in line.split()]


def swap(key, value):
    yield value, key


def test_a_mapper_runs_in_the_task_of_the_reducer_before_it():
    job = mr.Job(mr.Step(words, reducer=mr.sum), mr.Step(swap, total_order=True, descending=True))
    result = mr.test(job, ["a b a", "c a b"])
    assert list(result.pairs()) == [(3, "a"), (2, "b"), (1, "c")]
    assert result.summary.tasks == 3


def test_values_between_steps_are_exact():
    job = mr.Job(mr.Step(lambda *_: [((1, b"k"), {2.0})], reducer=listed), mr.Step(reducer=listed))
    assert repr(list(mr.test(job, [0]).pairs())) == "[((1, b'k'), [[{2.0}]])]"


@pytest.mark.parametrize("split_bytes", [None, 2, 300])
def test_several_inputs_arrive_in_the_order_named(split_bytes):
    job = mr.Job(
        mr.Step(lambda _, line: [("in", line.upper())], name="upper"),
        mr.Step(lambda _, line: [("in", line * 2)], input="input", name="twice"),
        mr.Step(reducer=listed, input=["twice", "input", "upper"]),
    )
    found = pairs_of(job, write("in", "a\nb\n"), split_bytes=split_bytes)
    assert found == [("in", ["aa", "bb", "a", "b", "A", "B"])]


def test_a_step_that_two_others_read_runs_once():
    def counted(source, line):
        mr.increment("calls")
        return words(source, line)

    job = mr.Job(
        mr.Step(counted, reducer=mr.sum, name="counts"),
        mr.Step(lambda _, count: [("all", count)], reducer=mr.sum, name="total"),
        mr.Step(
            lambda word, count: [(word, count / mr.side("total")["all"])],
            input="counts",
            side="total",
        ),
    )
    result = mr.test(job, ["a b a a"])
    assert dict(result.pairs()) == {"a": 0.75, "b": 0.25} and result.counters == {"calls": 1}


@pytest.mark.parametrize(
    "reader, records, message",
    [
        (lambda *_: mr.side("first").clear(), ["a"], "read-only"),
        (lambda *_: mr.side("other"), ["a"], "side='other'"),
        (lambda *_: None, ["a b c b"], "more than once(.|\n)*'b'"),
    ],
)
def test_misused_side_steps(reader, records, message):
    with pytest.raises(mr.JobFailed, match=message):
        mr.test(mr.Job(mr.Step(words, name="first"), mr.Step(reader, side="first")), records)


def halve(key, number):
    mr.increment("large", number > 3)
    yield key, number // 2


def test_a_loop_judges_its_counter_by_the_round():
    job = mr.Job(mr.Loop(mr.Step(halve), until_zero="large", max_rounds=4))
    result = mr.test(job, [16, 4])
    assert [value for _, value in result.pairs()] == [1, 0] and result.counters == {"large": 4}
    with pytest.raises(mr.JobFailed, match="max_rounds=4 with the counter 'large' still at 1"):
        mr.test(job, [32])


def test_a_loop_without_a_counter_runs_every_round():
    job = mr.Job(mr.Loop(mr.Step(halve), mr.Step(halve), max_rounds=3), mr.Step(swap))
    assert list(mr.test(job, [640]).pairs()) == [(10, "records")]


def test_a_counter_that_nothing_counts_is_noted():
    job = mr.Job(mr.Loop(mr.Step(halve), until_zero="lrage", max_rounds=4))
    assert "'lrage'" in mr.test(job, [16]).summary.notes[0]


def test_in_a_loop_a_name_means_its_latest_output():
    job = mr.Job(
        mr.Step(lambda *_: [("n", 0)], name="a"),
        mr.Step(lambda *_: [("n", 1)], name="b"),
        mr.Loop(
            mr.Step(lambda n, a: [(n, a + mr.side("b")[n])], input="a", side="b", name="next"),
            mr.Step(input="b", name="a"),
            mr.Step(input="next", name="b"),
            max_rounds=9,
        ),
    )
    assert list(mr.test(job, [0]).pairs()) == [("n", 55)]


def test_a_name_rebound_twice_in_one_round():
    add_side = lambda key, n: [(key, n + mr.side("x")[key])]  # noqa: E731
    job = mr.Job(
        mr.Step(lambda _, n: [("n", n)], name="x"),
        mr.Loop(
            mr.Step(add_side, side="x", name="x"),
            mr.Step(lambda key, n: [(key, n + 1)], name="y"),
            mr.Step(add_side, side="x", name="x"),
            max_rounds=2,
        ),
    )
    assert list(mr.test(job, [1]).pairs()) == [("n", 21)]


def test_finished_rounds_free_their_files():
    def files_held(key, value):
        yield (
            key,
            sum(
                name.startswith(("part", "shuffle"))
                for _, _, names in os.walk(".out.mapmill")
                for name in names
            ),
        )

    run_inline(
        mr.Job(mr.Loop(mr.Step(files_held, reducer=mr.max), max_rounds=20)), write("in", "x"), "out"
    )
    with open("out/part-00000.txt") as part:
        assert 1 <= int(part.read().split()[1]) <= 2


@pytest.mark.parametrize(
    "output, expected", [("out.csv", "key,value\nin,2\n"), ("out.txt", "in\t2\n")]
)
def test_a_job_may_end_in_a_loop(output, expected):
    job = mr.Job(
        mr.Step(lambda key, line: [(key, int(line))]), mr.Loop(mr.Step(halve), max_rounds=2)
    )
    run_inline(job, write("in", "8"), output)
    with open(output) as file:
        assert file.read() == expected


@pytest.mark.parametrize(
    "define, message",
    [
        (lambda: mr.Job(), "one or more"),
        (lambda: mr.Job([mr.Step()]), "an argument of its own"),
        (
            lambda: mr.Job(mr.Step(input="later"), mr.Step(name="later")),
            "no earlier step is named 'later'",
        ),
        (lambda: mr.Job(mr.Step(name="a"), mr.Step(name="a")), "two steps"),
        (lambda: mr.Job(mr.Step(), input_format="xml"), "input_format"),
        (lambda: mr.Step(name="input"), "cannot be named"),
        (lambda: mr.Step(mapper="words"), "must be a function"),
        (lambda: mr.Step(reducer=sum), "mr.sum"),
        (lambda: mr.Step(reducer=mr.top), r"mr.top\(10\)"),
        (lambda: mr.Step(reducers=0), "reducers"),
        (lambda: mr.Step(combiner=mr.mean, reducer=listed), "would change the answer"),
        (lambda: mr.Step(partitioner=swap, total_order=True), "partitioner"),
        (lambda: mr.Loop(mr.Step(), max_rounds=0), "max_rounds"),
    ],
)
def test_a_wrong_definition_is_refused_where_it_is_made(define, message):
    with pytest.raises(mr.UsageError, match=message):
        define()
