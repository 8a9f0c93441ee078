"""`.json` input: one array's elements, or else each top-level value."""

import gzip
import io
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import pairs_of, peak_mb, run_inline, write

import mapmill as mr
from mapmill.formats import json_pieces
from mapmill.formats.readers import read
from mapmill.formats.records import ReadContext
from mapmill.spec.blob import Blob
from mapmill.spec.errors import TaskError
from mapmill.spec.tasks import Split
from mapmill.storage.local import LocalStore

COPY = mr.Job(mr.Step())
ROWS = [{"n": n, "text": f'é "{n}" \\ ],[{{', "more": [{"a": None}, []]} for n in range(300)]
FORMS = {
    "minified": json.dumps(ROWS, separators=(",", ":")),
    "pretty": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines": "".join(json.dumps(row) + "\n" for row in ROWS),
    "objects": "\n\n".join(json.dumps(row, indent=2) for row in ROWS),
    "unindented": "\n".join(json.dumps(row, indent=0, separators=(", ", ": ")) for row in ROWS),
    "joined": "".join(map(json.dumps, ROWS)),
}


def records(path, job=COPY, **options):
    return [record for _, record in pairs_of(job, path, **options)]


def read_text(text, chunk_bytes=1 << 16, format="json", columns=None):
    """Each record with its line, and each bad record's line and text."""
    data, bad = text if isinstance(text, bytes) else text.encode(), []
    blob = Blob(write("a.json", data), len(data))
    reading = ReadContext(LocalStore(), "utf-8", "strict", chunk_bytes, bad.append, lambda _: None)
    reading.columns = columns
    batches = read(reading, Split("a.json", blob, format, None, 0, blob.size))
    found = [(item, b.place(row).line) for b in batches for row, item in enumerate(b.items)]
    return found, [(failure.place.line, failure.place.text) for failure in bad]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('"\\[]{},: \né\x1e'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\}'), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 0, 2]), st.integers(1, 40))
def test_any_values_are_read_as_json_lines_gives_them(values, indent, chunk_bytes):
    def items(text, format="json"):
        found, bad = read_text(text, chunk_bytes, format)
        assert not bad
        return repr([item for item, _ in found])

    expected = items("\n".join(map(json.dumps, values)), "jsonl")
    assert items(json.dumps(values, indent=indent)) == expected
    if len(values) != 1 or not isinstance(values[0], list):
        for between in ("\n", " \r\n\r\n", " "):
            assert items(between.join(json.dumps(v, indent=indent) for v in values)) == expected


@pytest.mark.parametrize("form", FORMS)
def test_a_large_file_is_rechunked(form, monkeypatch):
    monkeypatch.setattr(json_pieces, "LONG_LINE_BYTES", 1000)
    path = write("a.json.gz", gzip.compress(b"\xef\xbb\xbf" + FORMS[form].encode(), 0))
    job = mr.Job(mr.Step(lambda source, row: [(None, (row["n"], row["text"]))]))
    assert records(path, job, split_bytes=8000) == [(row["n"], row["text"]) for row in ROWS]
    run_inline(COPY, path, "out", split_bytes=3000)
    assert len(json.load(open("out/_SUCCESS"))["parts"]) > 2  # noqa: SIM115


@pytest.mark.parametrize("split_bytes", [None, 8000])
def test_members_of_an_archive(split_bytes):
    with tarfile.open("a.tar", "w") as archive:
        for name, text in {"a": FORMS["pretty"], "b": "[1]", "c": "[1]\n[2]", "d": "[]"}.items():
            member = tarfile.TarInfo(f"{name}.json")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    assert records("a.tar", split_bytes=split_bytes) == [*ROWS, 1, [1], [2]]


def test_a_block_of_one_array_on_one_line_is_a_record():
    assert records(write("a.json", "[1, 2]\n[3]\n[4]\n"), split_bytes=4) == [[1, 2], [3], [4]]


def test_another_encoding():
    assert records(write("a.json", FORMS["pretty"].encode("utf-16")), encoding="utf-16") == ROWS


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ("", [], []),
        ("\n [ \n] \n", [], []),
        ('\r\n[1,\r\n{"a":\r\n2}, 3]', [(1, 2), ({"a": 2}, 3), (3, 4)], []),
        ('[1,\n{"a":\n tru},\n3]', [(1, 1), (3, 4)], [(3, '{"a":\n tru}')]),
        ("[1,\n2 3,,4,]", [(1, 1), (4, 2)], [(2, "2 3"), (2, ""), (2, "")]),
        (b'["a",\n"\xff"]', [("a", 1)], [(2, '"\udcff"')]),
        ('{"a":[1,\n{"b":2}\n}x\n3\n', [({"b": 2}, 2), (3, 4)], [(1, '{"a":[1,'), (3, "}x")]),
        ('{\n "a": 1\n "b": 2\n}\n{\n}', [({}, 5)], [(3, '{\n "a": 1\n "b": 2\n}')]),
        (
            "2026-01-02\n{}{} 1\n{} x\n",
            [({}, 2), ({}, 2), (1, 2)],
            [(1, "2026-01-02"), (3, "{} x")],
        ),
        ("\x1ev1\n", [], [(1, "\x1fv1")]),
    ],
)
def test_lines_and_bad_records(text, good, bad, chunk_bytes):
    assert read_text(text, chunk_bytes) == (good, bad)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[1,\n{"a": 2', "cut short"),
        ('[1,\n"a, 2]', "never closed"),
        ('[1,\n{"a": 2}}, 3]', "closes nothing"),
    ],
)
def test_an_array_whose_elements_cannot_be_told_apart_is_never_skipped(text, problem):
    with pytest.raises(mr.JobFailed, match=f"(?s){problem}.*a.json:2"):
        records(write("a.json", text), skip_bad_records=10)


def test_errors_in_a_block_have_the_files_line():
    text = FORMS["pretty"].replace('"n": 250', '"n": 250x')
    line = text[: text.index("250x")].count("\n") + 1
    with pytest.raises(mr.JobFailed, match=f"(?s)not valid JSON.*at 'x.*a.json:{line}\n"):
        records(write("a.json", text), split_bytes=8000)


def test_limits(monkeypatch):
    monkeypatch.setattr(json_pieces, "_LOOKAHEAD_BYTES", 1000)
    monkeypatch.setattr(json_pieces, "MAX_LINE_BYTES", 1000)
    assert [row for row, _ in read_text(FORMS["minified"], 100)[0]] == ROWS
    with pytest.raises(TaskError, match="--input-format jsonl"):
        read_text(FORMS["minified"] + "\n[1]", 100)
    with pytest.raises(TaskError, match="longer than the limit"):
        read_text(json.dumps({"data": ROWS}, indent=1), 100)


@pytest.mark.parametrize(
    ("data", "stray"),
    [
        ("a.parquet", "dataset_info.json"),
        ("a.csv", "anything.json"),
        ("a.json.gz", "dataset_info.json"),
        ("a.txt", "dataset_info.json"),
        ("a.json", "README.md"),
    ],
)
def test_metadata_beside_data_is_refused(data, stray):
    write(f"in/{data}", ""), write(f"in/{stray}", "{}")
    with pytest.raises(mr.UsageError, match=rf"\(in/{stray}\).*'in/\*\*/\*{data[1:]}'"):
        records("in")


def test_a_folder_of_json_and_the_old_reading():
    write("in/a.json", "[1]"), write("in/b.JSON.gz", gzip.compress(b'{"a": 2}'))
    assert records("in") == [1, {"a": 2}]
    assert records("in", input_format="lines") == ["[1]", '{"a": 2}']


@pytest.mark.slow
def test_an_array_larger_than_memory():
    with open("a.json", "w") as file:
        file.write("[0")
        file.writelines(f',"{"x" * 1000}"' * 1000 for _ in range(400))
        file.write("]")
    job = write("job.py", "import mapmill as mr\nreducer = mr.sum\ndef mapper(s, x): yield 'n', 1")
    assert peak_mb("run", job, "a.json", "-o", "n.txt", "--workers", 1, "--memory", "256MB") < 256
    assert open("n.txt").read() == "n\t400001\n"  # noqa: SIM115
