"""Formulas, the null group, lone surrogates, and values that an output cannot hold."""

import csv
import json
import math
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, job_file, pairs_of, run_inline, write

import mapmill as mr
from mapmill.client.output_reader import OutputReader
from mapmill.columns import arrays
from mapmill.formats.formulas import formula_flags, is_formula

COMPUTED = [
    *("=1+1", "+SUM(A1)", "-2+3", "@SUM(A1)", "-1+cmd|x!A0", "-A1", "+A1", "@A1+1", "=x", "--1"),
    *("@A1", "@joe123+1"),
    *(" =1+1", "\t=1+1", "\r=1+1", "\n+A1", "\u3000=1", "\ufeff=1", "-\0SUM(1)", "- SUM (1)"),
    *("\uff1d1+1", "\uff0bSUM(A1)", "\uff0d2+3", "\uff20SUM(A1)", "-$A$1:B2", "+Sheet1!A1"),
    *('+"a"&"b"', "-(1)", "-x+1", '- item+hyperlink("u")', "+1-555-0100", "@cmd|' /C x'!A0"),
]
ORDINARY = [
    *("-5", "+3.2", "-1e9", "-1.5E-07", "-1,234.50", "-5%", " -5", "-$5", "-5 °C", "-05:00"),
    *("@name", "@name: hi (again)!", "@jean-luc", "-", "=", "---", "- item", "- item (note)"),
    *("-word", "--no-color", "+44 20 7946 0000", "+44 (0)20 7946", "+1 (555) 010-0100"),
    *("a=1+1", "'=1", "\tword", "ひらがな", "- covid-19", "", "@joe123", "@Al99"),
]


def records(items, name="in.jsonl"):
    return write(name, "".join(json.dumps(item) + "\n" for item in items))


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if path.endswith("tsv") else ","))


def bare(_, record):
    yield None, record


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("as_record", [False, True])
def test_only_what_a_spreadsheet_would_compute_gets_an_apostrophe(output, exact, as_record):
    step = mr.Step(lambda _, text: [(None, {"=a": text, "n": -5}) if as_record else (text, -5)])
    summary = run_inline(step, records(COMPUTED + ORDINARY), output, exact_csv=exact)
    mark = "" if exact else "'"
    assert table(output) == [
        [f"{mark}=a", "n"] if as_record else ["key", "value"],
        *([mark + text, "-5"] for text in COMPUTED),
        *([text, "-5"] for text in ORDINARY),
    ]
    said = f"before {len(COMPUTED) + as_record} cells that a spreadsheet would compute; --exact-csv"
    assert [said in note for note in summary.notes] == ([] if exact else [True])


def test_escaped_cells_are_counted_in_every_folder_and_other_formats_are_exact():
    job = mr.Job(mr.Step(bare), output_folder=lambda _, text: text[-1])
    path = records(["=1", "=2"])
    assert "2 cells" in run_inline(job, path, "out", output_format="csv").notes[0]
    assert run_inline(mr.Step(bare), path, "out.txt").notes == []
    assert Path("out.txt").read_text() == "=1\n=2\n"


@given(st.lists(st.builds(str.__add__, st.text(max_size=1), st.sampled_from(["", "=1", "1+A1"]))))
def test_the_first_byte_hides_no_formula(texts):
    assert formula_flags(arrays.from_strings(texts)).tolist() == list(map(is_formula, texts))


def add_up(key, counts):
    yield key, sum(counts)


def by_colour(_, colour):
    yield colour, 1


def by_count(count, colours):
    for colour in colours:
        yield colour, count


COUNTS = {
    "built-in": mr.Step(by_colour, reducer=mr.sum),
    "own": mr.Step(by_colour, reducer=add_up),
    "sorted": mr.Job(
        mr.Step(by_colour, reducer=mr.count),
        mr.Step(lambda k, n: [(n, k)], reducer=by_count, total_order=True, descending=True),
    ),
    "loop": mr.Job(mr.Step(by_colour), mr.Loop(mr.Step(reducer=mr.sum), max_rounds=2)),
}


@pytest.mark.parametrize("job", COUNTS.values(), ids=list(COUNTS))
@pytest.mark.parametrize("reducers", [1, 5])
def test_the_null_group_keeps_its_key(job, reducers):
    path = records([None, "teal", None])
    for output, header, rows in [
        ("out.txt", [], ["null\t2", "teal\t1"]),
        ("out.jsonl", [], ['{"key":"teal","value":1}', '{"key":null,"value":2}']),
        ("out.csv", ["key,value"], [",2", "teal,1"]),
    ]:
        run_inline(job, path, output, reducers=reducers, split_bytes=5)
        lines = Path(output).read_text().splitlines()
        assert (lines[: len(header)], sorted(lines[len(header) :])) == (header, rows)
    run_inline(job, path, "out.parquet", reducers=reducers)
    found = pq.read_table("out.parquet").sort_by("value")
    assert list(found.to_pydict().items()) == [("key", ["teal", None]), ("value", [1, 2])]


@pytest.mark.parametrize("format", ["text", "mr-out", "jsonl", "csv", "tsv", "parquet", "pairs"])
def test_the_null_group_is_read_back_apart_from_strings_like_it(format):
    path = records([None, "", "", "null", "null", "null"])
    run_inline(COUNTS["own"], path, "out", output_format=format, reducers=3)
    assert dict(OutputReader.at("out").pairs()) == {None: 1, "": 2, "null": 3}


def test_the_null_group_in_a_result_and_a_chart():
    result = mr.run(COUNTS["built-in"], records([None, "teal", None]), "out.csv", workers=1)
    assert list(result.pairs()) == [(None, 2), ("teal", 1)]
    run_inline(COUNTS["own"], "in.jsonl", "out")
    assert cli("results", "out").stdout.startswith("null  2")


def test_a_null_group_may_have_a_dict_that_makes_no_row():
    step = mr.Step(by_colour, reducer=lambda key, ones: [(key, {sum(ones): 0})])
    run_inline(step, records([None, "teal"]), "out.csv")
    assert table("out.csv") == [["key", "value"], ["", '{"1":0}'], ["teal", '{"1":0}']]


def test_bare_records_stay_bare():
    path = records([{"c": None}, {"c": "teal"}, {"c": None}])
    first = mr.Step(lambda _, row: [(row["c"], row)], reducer=lambda _, rows: [(None, next(rows))])
    total = mr.Step(lambda *_: [(None, 1)], reducer=mr.sum)
    for job, output, text in [
        (first, "first.jsonl", '{"c":null}\n{"c":"teal"}\n'),
        (first, "first.csv", 'c\n""\nteal\n'),
        (total, "total.txt", "3\n"),
    ]:
        run_inline(job, path, output, reducers=1)
        assert Path(output).read_text() == text


def test_key_comes_before_value():
    run_inline(mr.Step(lambda _, key: [(key, 1)]), records([None, "a"]), "out.csv")
    assert table("out.csv") == [["key", "value"], ["", "1"], ["a", "1"]]


@pytest.mark.parametrize("half", ["\ud83c", "\udce9"])
def test_a_lone_surrogate_goes_out_as_its_escape(half):
    path, escaped = records([{f"é{half}": [half]}]), ascii(half)[1:-1]
    step = mr.Step(lambda _, record: [(half, record), ("k", half)], total_order=True)
    run_inline(step, path, "out.jsonl")
    lines = Path("out.jsonl").read_text().splitlines()
    assert lines[1] == '{"key":"?","value":{"é?":["?"]}}'.replace("?", escaped)
    for output in ("out.jsonl", "out.txt", "out.csv"):
        run_inline(step, path, output, overwrite=True, report="report.html")
        assert [value for _, value in OutputReader.at(output).pairs()] == [
            half,
            {f"é{half}": [half]},
        ]


def twice(_, record):
    mr.increment("seen")
    yield None, {"n": record["n"], "x": 0.5}
    yield None, record


@mr.batch
def twice_in_batches(_, batch):
    mr.increment("seen", len(batch))
    yield batch["n"], pc.abs(batch["n"])
    yield batch["n"], batch["x"]


def with_nan_in(*bad):
    return records({"n": n, "x": math.nan if n in bad else 1.5} for n in range(1, 41))


@pytest.mark.parametrize("mapper", [twice, twice_in_batches, None])
@pytest.mark.parametrize("output", ["out.txt", "out.jsonl", "out.csv"])
@pytest.mark.parametrize("split_bytes", [None, 200])
def test_an_unwritable_value_names_its_record_which_can_be_skipped(mapper, output, split_bytes):
    step, path = mr.Step(mapper), with_nan_in(7, 33)
    with pytest.raises(mr.JobFailed, match="format cannot hold") as raised:
        run_inline(step, path, output, split_bytes=split_bytes)
    assert "in.jsonl:7\n" in str(raised.value) and not raised.value.failure.capsule
    with pytest.raises(mr.JobFailed, match="more bad records"):
        run_inline(step, path, output, split_bytes=split_bytes, skip_bad_records=1, overwrite=True)
    summary = run_inline(
        step, path, output, split_bytes=split_bytes, skip_bad_records=2, overwrite=True
    )
    listed = [(e["source"], e["line"]) for _, e in OutputReader.at(summary.rejected_file).pairs()]
    assert listed == [("in.jsonl", 7), ("in.jsonl", 33)]
    assert summary.counters == ({"seen": 38} if mapper else {})
    assert (
        summary.output_pairs == len(list(OutputReader.at(output).pairs())) == (76 if mapper else 38)
    )


def test_a_value_that_parquet_cannot_hold_is_skipped_beside_other_bad_records():
    path = write("in.jsonl", f'{{\n{{"n":1}}\n{{"n":{2**70}}}\n{{"n":3}}\n')
    summary = run_inline(mr.Step(bare), path, "out.parquet", skip_bad_records=2)
    assert pq.read_table("out.parquet").to_pydict() == {"n": [1, 3]}
    assert [entry["line"] for _, entry in OutputReader.at(summary.rejected_file).pairs()] == [1, 3]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_after_a_shuffle_the_pair_is_named_and_skipped(output):
    step = mr.Step(lambda _, row: [(f"={row['n']}", row["x"])], reducer=mr.sum)
    with pytest.raises(mr.JobFailed, match=r"key: +'=7', with nan"):
        run_inline(step, with_nan_in(7, 8), output)
    summary = run_inline(step, "in.jsonl", output, skip_bad_records=2, overwrite=True)
    listed = [entry["record"] for _, entry in OutputReader.at(summary.rejected_file).pairs()]
    assert listed == ["'=7', with nan", "'=8', with nan"]
    assert [value for _, value in OutputReader.at(output).pairs()] == [1.5] * 38
    assert ["38 cells" in note for note in summary.notes] == [True] * (output == "out.csv")


def test_a_mapper_runs_once_when_nothing_is_wrong_and_cannot_lose_records_when_run_again():
    seen, calls = set(), []

    def unseen(_, record):
        calls.append(1)
        if record["n"] not in seen:
            seen.add(record["n"])
            yield None, record

    run_inline(mr.Step(unseen), with_nan_in(), "good.jsonl", skip_bad_records=9)
    assert len(calls) == 40
    seen.clear()
    with pytest.raises(mr.JobFailed, match="format cannot hold"):
        run_inline(mr.Step(unseen), with_nan_in(7), "out.jsonl", skip_bad_records=9)


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
@pytest.mark.parametrize(
    "rows",
    [
        [{"a": "1", "b": "x\n2\ty"}, {"a": '"Hi" she said', "b": " "}],
        [{"a": "x\ny"}, {"a": "p;q"}, {"a": "r;s"}],
        [{"2020": "1", "2021": "2"}, {"2020": "3", "2021": "4"}],
        [{"a|b": "1|2", "c;d": "3;4"}],
    ],
)
def test_an_output_reads_back_with_no_option(output, rows):
    run_inline(mr.Step(bare), records(rows), output, split_bytes=9)
    for size in (None, 3):
        assert [row for _, row in pairs_of(mr.Step(), output, split_bytes=size)] == rows
    stored = OutputReader.at(output)
    assert [row for _, row in stored.pairs()] == rows
    # The settings of a run are for its other inputs.
    again = pairs_of(mr.Step(), stored.as_inputs(), csv={"skip": 1, "quote": None}, split_bytes=3)
    assert [row for _, row in again] == rows


def test_the_options_on_the_command_line_and_in_a_job_file():
    job = job_file("""
        csv = {"columns": ["id", "text"], "separator": ","}

        def mapper(source, row):
            yield row["id"], row["text"]
    """)
    given = job, write("in.csv", "Title\n1;=A1\n\n"), "--csv", "separator=;", "--csv", "skip=1"
    done = cli("run", *given, "--output-format", "csv", "--exact-csv")
    assert done.stdout == "key,value\n1,=A1\n" and "skipped 1 empty row." in done.stderr
    assert "Nothing found in 1 record" in cli("check", *given).stdout


def test_the_options_on_a_server(user):
    job = job_file("""
        import mapmill as mr

        def mapper(source, row):
            yield row["key"] or None, 1

        reducer = mr.sum
    """)
    given = job, write("in.csv", "=A1;x\n;y\n"), "--csv", "columns=key,other", "--exact-csv"
    user.json("run", *given, "--on", "server", "--output-format", "csv", "-r", 1, "-o", "out")
    assert list(OutputReader.at("out").pairs()) == [(None, 1), ("=A1", 1)]


def test_the_cache_is_not_used_for_other_settings():
    job, path = job_file("mapper = lambda _, row: [(None, row)]"), write("in.csv", "a\nb\nc\n")
    for skip, rows in enumerate([[{"a": "b"}, {"a": "c"}], [{"b": "c"}]]):
        result = mr.run(job, path, csv={"skip": skip}, incremental=True, workers=1)
        assert [row for _, row in result.pairs()] == rows
