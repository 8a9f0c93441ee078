"""Named inputs: which steps read them, and what is counted and reported of each."""

import json
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, job_file, pairs_of, run_inline, write

import mapmill as mr
from mapmill.client.check import check
from mapmill.driver.options import Options, job_at
from mapmill.report.page import graph
from mapmill.spec.job import NamedInput
from mapmill.spec.summary import StepNode
from mapmill.storage.local import LocalStore


def named(**paths):
    return [NamedInput(name, path) for name, path in paths.items()]


def tagged(tag):
    return lambda source, record: [(tag, record)]


def both(first="a", second="b"):
    return mr.Job(
        mr.Step(tagged("first"), input=first, name="one"),
        mr.Step(tagged("second"), input=second, name="two"),
        mr.Step(input=["one", "two"]),
    )


def test_a_step_reads_only_its_own_input(monkeypatch):
    inputs = named(a=write("a.txt", "x\n" * 500), b=write("b.txt", "y\n" * 70))
    read_bytes, read = Counter(), LocalStore.read

    def counting(self, blob, start, end):
        read_bytes[Path(blob.location).name] += end - start
        return read(self, blob, start, end)

    monkeypatch.setattr(LocalStore, "read", counting)
    assert Counter(pairs_of(both(), inputs)) == {("first", "x"): 500, ("second", "y"): 70}
    assert (read_bytes["a.txt"], read_bytes["b.txt"]) == (1000, 140)


def test_input_is_all_that_no_step_names():
    result = mr.test(both(None, "b"), {"a": [1], "b": [2], "c": [3]})
    assert list(result.pairs()) == [("first", 1), ("first", 3), ("second", 2)]
    assert result.summary.input_records == 3


@pytest.mark.parametrize(
    "job, names, message",
    [
        (both(), "a", "no earlier step and no input has that name .named inputs: 'a'"),
        (both(), "a b c", "no step reads the input 'c'"),
        (both(), "a b input", "no step reads the input with no name"),
        (both(), "a b two", "'two' names both a step and an input"),
        (both(None, "b"), "b", "one reads the inputs that no step names, and there are none"),
    ],
)
def test_names_must_match(job, names, message):
    with pytest.raises(mr.UsageError, match=message):
        mr.test(job, {name: [1] for name in names.split()})


def test_each_input_is_counted_and_its_bad_records_listed_once():
    """The second step reads one input again, a new one, and an earlier step, all in few tasks."""
    job = mr.Job(
        mr.Step(input="a", name="one"),
        mr.Step(input=["a", "b", "one"], name="two"),
        mr.Step(input=["b", "two"]),
    )
    for at in range(40):
        write(f"a/{at}.jsonl", "1\n" + "bad a\n" * (at == 39))
        write(f"b/{at}.csv", "n,m\n1,2\n" + "bad b\n\n" * (at == 0))
    summary = run_inline(job, named(a="a", b="b"), "out", skip_bad_records=2)
    listed = Path(summary.rejected_file).read_text().splitlines()
    assert [json.loads(line)["record"] for line in listed] == ["bad a", "bad b"]
    assert (summary.input_records, summary.output_pairs) == (80, 160)
    assert summary.notes == ["skipped 1 empty row"]


def test_one_file_under_two_names_is_two_inputs():
    path = write("in.txt", "x\ny\n")
    for reused in (0, 2):
        options = {"incremental": True, "cache": "cache", "overwrite": True}
        summary = run_inline(both(), named(a=path, b=path), "out.txt", **options)
        assert (summary.input_records, summary.reused_tasks) == (4, reused)
        assert Path("out.txt").read_text() == "first\tx\nfirst\ty\nsecond\tx\nsecond\ty\n"


def test_every_input_of_a_task_keeps_its_types():
    """So many small files are packed into tasks, one of which reads both inputs."""
    small = pa.array([1], pa.int8())
    pq.write_table(pa.table({"x": small}), "a.parquet")
    pq.write_table(pa.table({"y": small}), "b.parquet")
    for at in range(70):
        write(f"c/{at}.jsonl", "{}\n")
    step = mr.Step(lambda _, row: [(None, row)], input=["a", "b", "c"])
    run_inline(step, named(a="a.parquet", b="b.parquet", c="c"), "out.parquet")
    assert pq.read_schema("out.parquet").types == [pa.int8(), pa.int8()]


def test_a_command_makes_lines_of_its_own_input_only():
    job = mr.Job(
        mr.Step(mr.command("cat"), input="a", name="one"),
        mr.Step(lambda source, row: [(None, row["n"])], input="b"),
    )
    inputs = named(a=write("a.csv", "n\n1\n"), b=write("b.csv", "n\n2\n"))
    assert pairs_of(job, inputs) == [(None, "2")]


JOB = """
    import mapmill as mr

    def fail_unless_fixed(key, values):
        open("fixed")
        yield key, len(list(values))

    job = mr.Job(
        mr.Step(lambda source, line: [(line, 1)], input="a", name="one"),
        mr.Step(lambda source, line: [(line, 1)], input="b", name="two"),
        mr.Step(reducer=fail_unless_fixed, input=["one", "two"], name="last"),
    )
"""


def test_check_samples_every_name():
    write("fixed", "")
    for at in range(30):
        write(f"many/{at}.txt", "x\n" * 9)
    inputs = [*named(a="many/1*"), *named(b=write("b.txt", "y\n" * 9)), *named(a="many/2*")]
    checked = check(job_at(job_file(JOB)), inputs, Options(limit=4))
    assert (checked.findings, checked.pairs) == ([], ["('x', 4)", "('y', 4)"])


@pytest.mark.slow
def test_resume_and_keep_know_the_names_and_the_limit():
    write("x.txt", "x\nx\nx\n"), write("y.txt", "y\n")
    run = ["run", job_file(JOB), "-o", "out.txt", "--max-attempts", 1]
    inputs = ["--input", "a=x.txt", "--input", "b=y.txt"]
    cli(*run, *inputs, "--limit", 2, status=1)
    swapped = ["--input", "b=x.txt", "--input", "a=y.txt", "--limit", 2]
    assert "the list of inputs has changed" in cli(*run, *swapped, "--resume", status=2).stderr
    assert "--limit has changed" in cli(*run, *inputs, "--resume", status=2).stderr
    job_file(JOB.replace('open("fixed")', ""))
    said = cli(*run, *inputs, "--limit", 2, "--resume", "--keep", "last").stderr
    assert "Resumed from" in said and "--limit ended the input 'a' after 2 records" in said
    assert Path("out.txt").read_text() == "x\t2\ny\t1\n"


def test_the_graph_has_a_node_for_each_input():
    steps = [StepNode("one", (), (), False, False), StepNode("two", ("b", "one"), (), True, False)]
    edges = [(source.step.name, target.step.name) for source, target, _ in graph(steps, [])[1]]
    assert edges == [("input", "one"), ("b", "two"), ("one", "two")]
