"""`Job(outputs=[...])`: each named step has a folder of its own, and all are published together."""

import json
from collections import Counter
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conformance import FILTER
from support import ROOT, cli, job_file, leftovers, pairs_of, run_inline, tree, write

import mapmill as mr
from mapmill.client.inline import InlineExecutor
from mapmill.client.output_reader import OutputReader
from mapmill.driver.options import Options
from mapmill.driver.run import Run
from mapmill.spec.errors import StorageError
from mapmill.spec.job import JobCode
from mapmill.storage.s3 import S3

LINES = ["a b", "x", "b c", "y"]
CLEAN, REJECTED = [(None, {"text": "a b"}), (None, {"text": "b c"})], [("x", 1), ("y", 1)]


@pytest.fixture(autouse=True)
def files(in_an_empty_folder):
    job_file(FILTER)
    write("in.txt", "\n".join(LINES))


def run_filter(output="out", inputs=("in.txt",), **options):
    """Returns the summary and the labels of the stages."""
    code, options = JobCode(str(Path("job.py").resolve())), Options(output, **options)
    run = Run(code, list(inputs), options, how_to_resume=str)
    summary, _ = run.on(InlineExecutor(None))
    return summary, [stage.progress.label for stage in run.history.labelled_stages()]


def read(path):
    return list(OutputReader.at(path).pairs())


def steps(*names):
    return [mr.Step(name=name, input="input") for name in names]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "pairs"])
def test_each_output_has_its_own_columns_and_needs_no_further_stage(format):
    summary, stages = run_filter(output_format=format)
    assert (read("out/clean"), read("out/rejected")) == (CLEAN, REJECTED)
    assert stages == ["map judged", "map clean", "map rejected", "reduce rejected"]
    assert {name: each.pairs for name, each in summary.outputs.items()} == {
        "clean": 2,
        "rejected": 2,
    }
    assert summary.output_pairs == 4 and summary.counters == {"judged": 4, "cleaned": 4}


def test_only_the_manifest_of_the_whole_needs_the_new_version():
    run_filter()
    found = tree("out")
    versions = {name: json.loads(found[name])["format_version"] for name in found if "_" in name}
    assert versions == {"_SUCCESS": 2, "clean/_SUCCESS": 1, "rejected/_SUCCESS": 1}


def test_tasks_that_find_different_columns_agree_within_each_output():
    def one(source, line):
        yield None, {line[0]: 1}

    job = mr.Job(
        mr.Step(one, name="wide"), mr.Step(name="lines", input="input"), outputs=["wide", "lines"]
    )
    run_inline(job, "in.txt", "out", output_format="parquet", split_bytes=4)
    schemas = {tuple(pq.read_schema(part).names) for part in Path("out/wide").glob("part-*")}
    assert schemas == {("a", "x", "b", "y")}
    assert pq.read_table("out/lines")["value"].to_pylist() == LINES


def test_an_output_that_later_steps_read_is_computed_once():
    calls = Counter()

    def counted(name):
        def mapper(key, line):
            calls[name] += 1
            yield line, line + name

        return mapper

    job = mr.Job(
        mr.Step(counted("1"), name="first"),
        mr.Step(counted("2"), name="second"),
        mr.Step(
            lambda _, line: [(line, mr.side("first")[line])],
            None,
            name="third",
            input="input",
            side="first",
        ),
        outputs=["third", "first", "second"],
    )
    result = mr.test(job, ["a", "b"])
    assert (
        list(result["first"].pairs()) == list(result["third"].pairs()) == [("a", "a1"), ("b", "b1")]
    )
    assert list(result["second"].pairs()) == [("a1", "a12"), ("b1", "b12")]
    assert calls == {"1": 2, "2": 2}


def test_an_output_in_a_loop_is_its_last_round():
    def double(key, n):
        mr.increment("doubled")
        yield key, 2 * n

    job = mr.Job(
        mr.Step(name="n"),
        mr.Loop(mr.Step(double, name="n"), mr.Step(lambda k, n: [(k, n + 1)]), max_rounds=2),
        mr.Step(reducer=mr.sum, name="total"),
        outputs=["n", "total"],
    )
    result = mr.test(job, [1, 2])
    assert [n for _, n in result["n"].pairs()] == [6, 10]
    assert list(result["total"].pairs()) == [("records", 18)]
    assert result.counters == {"doubled": 4}


def test_each_output_has_its_own_rule_for_null_keys():
    def mixed(source, line):
        yield (None if " " in line else line), 1

    job = mr.Job(
        mr.Step(mixed, reducer=mr.sum, name="grouped"),
        mr.Step(name="copied"),
        mr.Step(mixed, input="input", name="plain"),
        outputs=["grouped", "copied", "plain"],
    )
    run_inline(job, "in.txt", "out", reducers=1)
    found = tree("out")
    assert (
        found["grouped/part-00000.txt"]
        == found["copied/part-00000.txt"]
        == b"null\t2\nx\t1\ny\t1\n"
    )
    assert found["plain/part-00000.txt"] == b"1\nx\t1\n1\ny\t1\n"
    assert read("out/grouped")[0] == (None, 2)
    manifests = [json.loads(found[f"{name}/_SUCCESS"]) for name in ("grouped", "plain")]
    assert [each["format_version"] for each in manifests] == [2, 1]


def by_length(**settings):
    return mr.Job(
        mr.Step(lambda _, line: [(str(len(line)), line)], name="lines"),
        mr.Step(reducer=mr.count, name="counts", reducers=1),
        outputs=["lines", "counts"],
        **settings,
    )


def test_settings_for_columns_may_be_given_for_each_output():
    counts = pa.schema({"length": pa.string(), "n": pa.int16()})
    job = by_length(
        output_columns={"lines": ["length", "text"]},
        output_schema={"counts": counts},
        partition_by={"lines": ["length"]},
    )
    run_inline(job, "in.txt", "out", output_format="parquet")
    assert pq.read_table("out/lines/length=3").to_pydict() == {"text": ["a b", "b c"]}
    assert pq.read_table("out/counts") == pa.table([["1", "3"], [2, 2]], schema=counts)
    rows = [{"text": line, "length": str(len(line))} for line in sorted(LINES, key=len)]
    for folder in ("out", ROOT / "tests/stored/partitions-v2"):
        assert [row for _, row in read(f"{folder}/lines")] == rows
    result = mr.test(job, LINES)
    assert result["counts"].to_arrow() == pq.read_table("out/counts")
    assert result["lines"].to_arrow().sort_by("length").to_pylist() == rows
    with pytest.raises(mr.UsageError, match="has named outputs"):
        result.to_arrow()


def test_one_schema_may_hold_for_all_outputs():
    job = by_length(output_schema={"length": pa.string(), "lines": pa.large_string()})
    assert job.outputs["lines"].schema == job.outputs["counts"].schema != b""
    job = by_length(output_schema={"counts": {"length": pa.string(), "n": pa.int8()}})
    assert (job.outputs["lines"].columns, job.outputs["counts"].columns) == ((), ("length", "n"))


def test_output_folder_divides_each_output():
    job = mr.Job(*steps("a", "b"), outputs=["a", "b"], output_folder=lambda _, line: str(len(line)))
    run_inline(job, "in.txt", "out")
    assert [name for name in tree("out") if "part" in name] == [
        f"{name}/{length}/part-00000.txt" for name in "ab" for length in (1, 3)
    ]


def test_an_empty_output_is_there_and_is_an_input():
    run_filter(inputs=[write("good.txt", "a b")], output_format="parquet")
    assert read("out/rejected") == pairs_of(mr.Step(), "out/rejected") == []


def test_a_failure_publishes_nothing_and_resume_repeats_nothing():
    write("stop", "")
    with pytest.raises(mr.JobFailed):
        run_filter(output_format="csv", max_attempts=1)
    assert not Path("out").exists()
    Path("stop").unlink()
    summary, _ = run_filter(output_format="csv", max_attempts=1, resume=True)
    assert summary.resumed_tasks == 2 and summary.counters == {"judged": 4, "cleaned": 4}
    assert (read("out/clean"), read("out/rejected")) == (CLEAN, REJECTED) and not leftovers()


def test_keep_reuses_a_finished_output_unless_its_columns_have_changed():
    write("stop", "")
    with pytest.raises(mr.JobFailed):
        run_filter(output_format="csv", max_attempts=1)
    fixed = FILTER.replace("assert not", "print, ")
    job_file(fixed.replace("outputs=", "output_columns={'clean': ['t']}, outputs="))
    with pytest.raises(mr.UsageError, match="changed their shape"):
        run_filter(output_format="csv", resume=True, keep="rejected")
    job_file(fixed)
    summary, _ = run_filter(output_format="csv", resume=True, keep="rejected")
    assert summary.resumed_tasks == 2
    assert (read("out/clean"), read("out/rejected")) == (CLEAN, REJECTED)


def test_overwrite_replaces_all_outputs_and_spares_foreign_files():
    run_filter()
    run_inline(mr.Job(*steps("other"), outputs=["other"]), "in.txt", "out", overwrite=True)
    assert list(tree("out")) == ["_SUCCESS", "other/_SUCCESS", "other/part-00000.txt"]
    with pytest.raises(mr.UsageError, match="overlaps the input"):
        run_filter(inputs=["out/other"], overwrite=True)
    write("out/other/notes.txt", "mine")
    with pytest.raises(mr.UsageError, match=r"holds other/notes\.txt"):
        run_filter(overwrite=True)


def test_incremental_reuses_the_parts_of_each_output():
    job_file("""
        import mapmill as mr
        job = mr.Job(
            mr.Step(lambda _, line: [(None, line)], name="same"),
            mr.Step(lambda _, line: [(None, line.upper())], input="input", name="upper"),
            outputs=["same", "upper"],
        )
    """)
    run_filter("first", incremental=True)
    summary, _ = run_filter(inputs=["in.txt", write("more.txt", "z")], incremental=True)
    assert summary.reused_tasks == 2
    assert [line for _, line in read("out/same")] == [*LINES, "z"]
    assert [line for _, line in read("out/upper")] == ["A B", "X", "B C", "Y", "Z"]


@pytest.mark.parametrize("output", [None, "out.jsonl"])
def test_one_file_cannot_hold_them(output):
    with pytest.raises(mr.UsageError, match=r"named outputs \(clean, rejected\), so -o must name"):
        run_filter(output)
    assert not Path("out.jsonl").exists() and not leftovers()


@pytest.mark.parametrize(
    "names, settings, message",
    [
        ("ab", {"outputs": ["a", "c"]}, r"lists 'c', but no step has that name \(known: a, b\)"),
        ("ab", {"outputs": ["a"]}, "nothing writes or reads the last step, b: add it to outputs"),
        ("ab", {"outputs": ["b", "b"]}, "names 'b' twice"),
        ("ab", {"outputs": []}, "one or more names"),
        ("ab", {"outputs": "b"}, "takes a list"),
        ("aA", {"outputs": ["a", "A"]}, "take it for 'a'"),
        ("a", {"outputs": ["a"], "partition_by": {"b": ["x"]}}, "'b', which is not in outputs"),
        ("a", {"outputs": ["a"], "output_columns": {"a": "x"}}, "for the output 'a', output_col"),
        ("a", {"output_columns": {"a": ["x"]}}, "output_columns takes a list"),
        *(
            ([name], {"outputs": [name]}, "cannot be a folder")
            for name in ("a/b", "..", "_x", ".x", "day=1", "part-00000", "a\n", "x" * 256)
        ),
    ],
)
def test_a_wrong_job_is_refused(names, settings, message):
    with pytest.raises(mr.UsageError, match=message):
        mr.Job(*steps(*names), **settings)


def test_the_last_step_of_a_loop_may_only_feed_the_next_round():
    mr.Job(mr.Loop(mr.Step(name="a"), mr.Step(), max_rounds=2), outputs=["a"])
    with pytest.raises(mr.UsageError, match="nothing writes or reads the last step, step 2"):
        mr.Job(mr.Loop(*steps("a"), mr.Step(), max_rounds=2), outputs=["a"])


def test_a_result_gives_each_output_and_never_mixes_them():
    result = mr.test("job.py", LINES)
    clean = result["clean"]
    assert clean.path == result.path / "clean" and clean.summary.output_pairs == 2
    with pytest.raises(mr.UsageError, match=r"choose result\['clean'\] or result\['rejected'\]"):
        list(result.pairs())
    with pytest.raises(KeyError, match="clean, rejected"):
        result["other"]
    with pytest.raises(TypeError, match="not iterable"):
        list(result)
    del result
    assert list(clean.pairs()) == CLEAN


def test_one_output_is_an_input_and_no_input_mixes_them():
    run_filter("runs/1", output_format="jsonl")
    for one in ("runs/1/clean", "runs/*/clean", "runs/**/clean/*"):
        assert [row for _, row in pairs_of(mr.Step(), one)] == [row for _, row in CLEAN]
    for both in ("runs/1/", "runs/1/*", "runs", "runs/**/*.jsonl", "runs/1/*/part-00000.jsonl"):
        with pytest.raises(mr.UsageError, match="choose runs/1/clean or runs/1/rejected"):
            pairs_of(mr.Step(), both)
    assert len(pairs_of(mr.Step(), ["runs/1/clean", "runs/1/rejected"])) == 4


@pytest.mark.slow
def test_on_s3_no_output_can_be_read_until_all_are_in_place(bucket, monkeypatch):
    out, copy, copies = f"{bucket.url}/out", S3.copy, count()
    run_inline(mr.Job(*steps("clean", "old"), outputs=["clean", "old"]), "in.txt", out)

    def copy_one(self, *arguments):
        if next(copies):
            raise StorageError("cut off")
        copy(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(mr.JobFailed, match="cut off"):
        patch.setattr(S3, "copy", copy_one)
        run_filter(out, overwrite=True)
    assert not [key for key in bucket.keys("out/") if key.endswith("_SUCCESS")]
    for name in ("clean", "rejected"):
        with pytest.raises(mr.UsageError, match=r"partly published|matches no objects"):
            pairs_of(mr.Step(), f"{out}/{name}")
    run_filter(out, overwrite=True, resume=True)
    run_filter("expected")
    assert bucket.tree("out") == tree("expected") and not bucket.leftovers()
    assert read(f"{out}/rejected") == REJECTED and len(pairs_of(mr.Step(), f"{out}/clean")) == 2
    with pytest.raises(mr.UsageError, match=f"choose {out}/clean or"):
        pairs_of(mr.Step(), out)
    run_inline(mr.Step(), "in.txt", out, overwrite=True)
    assert list(bucket.tree("out")) == ["_SUCCESS", "part-00000.txt"]


def test_a_stored_output_of_format_version_2_still_opens():
    stored = ROOT / "tests/stored/outputs-v2"
    assert (read(f"{stored}/clean"), read(f"{stored}/rejected")) == (CLEAN, REJECTED)
    shown = json.loads(cli("results", stored, "--json").stdout)
    assert shown["outputs"] == json.loads(json.dumps({"clean": CLEAN, "rejected": REJECTED}))


@pytest.mark.slow
def test_the_commands_show_each_output():
    said = cli("run", "job.py", "in.txt", "-o", "out").stderr
    assert "clean/: 2 pairs" in said and "rejected/: 2 pairs" in said
    alone = cli("results", "out/rejected").stdout
    assert alone.startswith("x  1") and cli("results", "out").stdout.endswith(f"rejected:\n{alone}")
    checked = json.loads(cli("check", "job.py", "in.txt", "--json").stdout)
    assert not checked["findings"] and "('rejected', ('x', 1))" in checked["pairs"]
