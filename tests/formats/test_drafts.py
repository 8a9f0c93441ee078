"""A task's own draft of a CSV or Parquet part is the part that a later stage would have written."""

import datetime
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, job_file, run_inline, tree, write

import mapmill as mr
from mapmill.formats.writers import Draft
from mapmill.spec.errors import JobFailed

CELLS = [None, 1, -1, 2**63, 2**53 + 1, 0.5, "x", "=1+1", "a\nb", {}, {"n": 1}, [], [1], (1, "a")]
CELLS.append(datetime.datetime(2020, 1, 2))


def run(tasks, format, **options):
    """Each list of pairs is a task, and each pair a batch. Gives the parts and the summary."""
    inputs = [write(f"in/{at}.txt", f"{at}\n") for at in range(len(tasks))]
    step = mr.Step(lambda _, line: tasks[int(line)])
    shutil.rmtree("out", ignore_errors=True)
    summary = run_inline(step, inputs, "out", 16, output_format=format, **options)
    if format == "parquet":
        tables = map(pq.read_table, sorted(Path("out").glob("part-*")))
        return [(table.schema, table.to_pylist()) for table in tables], summary
    return [data for name, data in tree("out").items() if name.startswith("part-")], summary


def bare(*rows):
    return [(None, row) for row in rows]


@pytest.mark.parametrize("format", ["csv", "tsv", "parquet"])
@pytest.mark.parametrize(
    ("tasks", "rewritten"),
    [
        ([bare({"a": 1, "b": "x"}, {"b": "y"}), bare({"a": 2, "b": "z"})], 0),
        ([bare({"a": 1}), [], bare({"a": 2})], 1),
        ([bare({"a": 1}, {"a": 2, "b": 3}), bare({"a": 4, "b": 5})], 1),
        ([bare({"a": 1}), bare({"b": 2})], 2),
    ],
)
def test_only_parts_without_a_fitting_draft_are_written_again(format, tasks, rewritten):
    parts, summary = run(tasks, format)
    assert len(parts) == len(tasks) and summary.output_pairs == sum(map(len, tasks))
    assert summary.tasks == len(tasks) + rewritten


def test_a_line_break_in_one_part_of_a_tsv_quotes_every_header():
    parts, _ = run([bare({"a": "x\ny"}), bare({"a": "x"}), bare({"a": "x"}, {"a": "\n"})], "tsv")
    assert [part.split(b"\n")[0] for part in parts] == [b'"a"'] * 3


@st.composite
def similar_tasks(draw):
    cells = st.sampled_from(draw(st.lists(st.sampled_from(CELLS), min_size=1, max_size=2)))
    rows = st.fixed_dictionaries({"a": cells}, optional={"value": cells})
    keys = st.sampled_from(draw(st.sampled_from([[None], ["k"], [None, "k"]])))
    return draw(st.lists(st.lists(st.tuples(keys, rows), max_size=3), min_size=1, max_size=3))


@pytest.mark.slow
@settings(max_examples=100)
@given(similar_tasks(), st.sampled_from(["csv", "tsv", "parquet"]), st.sampled_from([0, 9]))
def test_drafts_change_nothing(tasks, format, skip):
    def outcome():
        try:
            parts, summary = run(tasks, format, skip_bad_records=skip)
        except JobFailed as error:
            return str(error)
        return parts, summary.notes, summary.rejected, summary.output_pairs

    with_drafts = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Draft, "add", lambda *_: None)
        assert outcome() == with_drafts


@pytest.mark.slow
def test_drafts_are_resumed_made_again_if_damaged_and_cached():
    job = job_file("""
        import os

        def mapper(_, line):
            assert line != "2" or os.path.exists("mended")
            yield None, {"n": int(line)}
    """)
    call = ["run", job, *(write(f"in/{at}.txt", f"{at}\n") for at in range(3)), "--workers", 1]
    call += ["--output-format", "csv"]
    cli(*call, "-o", "out", status=1)
    [draft] = [path for path in Path().rglob("part-*") if path.read_bytes() == b"n\n0\n"]
    draft.write_bytes(b"n\n7\n"), write("mended", "")
    assert json.loads(cli(*call, "-o", "out", "--resume", "--json").stdout)["resumed_tasks"]
    assert [tree("out")[f"part-0000{at}.csv"] for at in range(3)] == [
        b"n\n0\n",
        b"n\n1\n",
        b"n\n2\n",
    ]
    for name, reused in (("first", 0), ("second", 3)):
        done = cli(*call, "-o", name, "--incremental", "--cache", "cache", "--json")
        assert json.loads(done.stdout)["reused_tasks"] == reused and tree(name) == tree("out")
