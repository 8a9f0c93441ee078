import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import pairs_of, run_inline, write

import mapmill as mr

CLEAN = [{"id": "1", "note": "a b"}, {"id": "007", "note": ""}]


def rows(content, name="in.csv", **options):
    return [row for _, row in pairs_of(mr.Step(), write(name, content), **options)]


def at_every_split_size(content, name="in.csv", **csv):
    whole = rows(content, name, csv=csv)
    for size in range(1, len(content) + 1, 1 + len(content) // 16):
        assert rows(content, name, csv=csv, split_bytes=size) == whole
    return whole


def test_a_quoted_line_break_is_not_a_row():
    expected = [{"id": "1", "note": "p\n2,q"}, {"id": "3", "note": "r"}]
    assert at_every_split_size('id,note\n1,"p\n2,q"\n3,r\n') == expected


@pytest.mark.parametrize(
    "content",
    [
        "id,note\n1,a b\n007,",
        "id;note\n1;a b\n007;\n",
        "id\tnote\n1\ta b\n007\t\n",
        "sep=;\r\nid;note\r\n1;a b\r\n007;\r\n",
        "id|note\n1|a b\n007|\n",
        "id,note\r\n1,a b\r\n007,\r\n",
        "id,note\r1,a b\r007,\r",
        '\ufeff"id";"note"\n"1";"a b"\n"007";""\n',
        "\n,\nid,note\n\n1,a b\n,\n  \n007,\n\n",
        "id, note\n1, a b\n007, \n",
        "id,note,\n1,a b,\n007,,\n",
    ],
)
def test_as_people_save_it(content):
    assert at_every_split_size(content) == CLEAN


@pytest.mark.parametrize(
    "content, settings",
    [
        ("1,a b\n007,\n", {"columns": "id, note"}),
        ("\n1;a b\n007;;\n", {"columns": ["id", "note"]}),
        ('Sales "26\n\nby, region\nid,note\n1,a b\n007,\n', {"skip": 3}),
        ("x,x\n1,a b\n007,\n", {"skip": 1, "columns": "id,note"}),
        ("id:note\n1:a b\n007:\n", {"separator": ":"}),
        ("id\tnote\n1\ta b\n007\t\n", {"separator": "tab"}),
        ("id note\n1 'a b'\n007 ''\n", {"separator": " ", "quote": "'"}),
    ],
)
def test_settings(content, settings):
    assert at_every_split_size(content, **settings) == CLEAN


@pytest.mark.parametrize(
    "field, settings, text",
    [
        ('"x \\"y\\"\n"', {"escape": "\\"}, 'x "y"\n'),
        ('"x""y"', {"escape": '"'}, 'x"y'),
        ("x\\\ny\\,z", {"escape": "\\", "quote": "none"}, "x\ny,z"),
        ("'x\ny'", {"quote": "'"}, "x\ny"),
        ('"x', {"quote": None}, '"x'),
    ],
)
def test_quotes_and_escapes(field, settings, text):
    found = at_every_split_size(f"a,b\n1,{field}\n2,z\n", **settings)
    assert found == [{"a": "1", "b": text}, {"a": "2", "b": "z"}]


@pytest.mark.parametrize(
    "settings",
    [
        *({"sep": ";"}, {"separator": ";;"}, {"separator": '"'}, {"quote": ""}, {"skip": -1}),
        *({"columns": "a,a"}, {"columns": ""}, {"escape": "\n"}, "separator=;"),
    ],
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(mr.UsageError, match="csv"):
        mr.Job(mr.Step(), csv=settings)


def test_settings_that_do_not_fit_the_input_are_refused():
    with pytest.raises(mr.UsageError, match="--input-format csv"):
        rows("a;b\n", "in.txt", csv={"separator": ";"})
    with pytest.raises(mr.JobFailed, match="skip=1"):
        rows("a,b\n1,2\n", csv={"columns": "a,b"})
    with pytest.raises(mr.JobFailed, match="3 fields, but --csv columns= names 2"):
        rows("1,2,3\n", csv={"columns": "a,b"})


def test_a_header_may_hold_numbers():
    assert rows("land,2020\nx,1\n") == [{"land": "x", "2020": "1"}]
    assert rows("0,total\n5,1\n") == [{"0": "5", "total": "1"}]
    assert rows("0,1\n5,6\n", csv={"skip": 0}) == [{"0": "5", "1": "6"}]


def test_quotes_in_tab_separated_text():
    def texts(*fields, **settings):
        content = "id\ttext\n" + "".join(f"1\t{field}\n" for field in fields)
        return [row["text"] for row in at_every_split_size(content, "in.tsv", **settings)]

    assert texts('"Hi" she said', '"a\tb"', '"c\nd"') == ['"Hi" she said', "a\tb", "c\nd"]
    assert texts('"a', "b", 'c"', quote="none") == ['"a', "b", 'c"']
    assert texts('"a', 'c"', quote='"') == ["a\n1\tc"]


@pytest.mark.parametrize("split_bytes", [None, 4])
def test_the_summary_counts_empty_rows(split_bytes):
    path = write("in.csv", "a,b\n\n1,2\n,\n3,4\n \n")
    summary = run_inline(mr.Step(), path, "out", split_bytes=split_bytes)
    assert (summary.input_records, summary.notes) == (2, ["skipped 3 empty rows"])


def test_the_separator_is_the_one_of_the_header_that_fits_the_rows():
    assert rows("a;b,c,d\n1;2\n") == [{"a": "1", "b,c,d": "2"}]
    assert rows("sep=;\na;b,c\n1;2,3\n") == [{"a": "1", "b,c": "2,3"}]
    assert rows("a;b\n1,5;x,y,z\n") == [{"a": "1,5", "b": "x,y,z"}]
    assert rows('"a,1,2";b\n1;2\n') == [{"a,1,2": "1", "b": "2"}]
    assert rows("a,b,c\td\n1\t2\n", "in.tsv") == [{"a,b,c": "1", "d": "2"}]


def test_a_quote_inside_an_unquoted_field_is_text():
    assert at_every_split_size('a,b\n5" nail,x\ny,6" nail\n') == [
        {"a": '5" nail', "b": "x"},
        {"a": "y", "b": '6" nail'},
    ]


@pytest.mark.parametrize(
    "content, line, cause",
    [
        ("Sales 2026\nid,note\n1,a\n", 1, "title"),
        ("Sales 2026\n\nid;note\n1;a\n", 1, "title"),
        ("Sales\nby region\nid\tnote\n1\ta\n2\tb\n", 1, "title"),
        ("Sales 2026,\nid,note\n1,a\n", 1, "title"),
        ("Sales, 2026\nid,note,more\n1,a,b\n", 2, "title"),
        ("Title\nid;note\n1;a\n2;b\nEnd of report\n", 1, "title"),
        ("id,id\n1,2\n", 1, "column 'id' 2 times"),
        ("id,id\n1,2\n", 1, "skip=1 .* columns="),
        ("Sales\nid,note\n1,a\n2,b\n", 1, "skip="),
        ("a;b,c\n1;2,3\n", 1, "could be separated by"),
        ("a,b,c;d\n1,2,3;4\n", 1, "separator="),
        ("101,4.50\n102,3.25\n", 1, "columns="),
        ('"101","4.50"\n"102","3.25"\n', 1, "columns="),
        ("101;4,50\n102;3\n", 1, "columns="),
        ("2026-01-02,tea,3\n2026-01-03,jam,4\n", 1, "columns="),
        ('a\tb\n1\t"x\n2\ty\n3\tz"\n', 2, "complete rows .* quote=none"),
        ('a\tb\tc\n1\t"x\ty\n\n2\tz"\tw\n', 2, "complete rows .* quote=none"),
        ('a\tb\n1\t"x\n2\ty\n', 2, "never closed: .* quote=none"),
        ('a,b\n1,"x \\"y\\" z"\n', 2, "escape="),
        ('id,note\n1,"x\ny"\n2,a,b\n', 4, "has 3 fields, but the header on line 1 has 2"),
        ("id,note\n1\n", 2, "has 1 field"),
        ('id,note\n1,"a"b\n', 2, "not valid CSV"),
        ('id,note\n1,a\n2,"open\n3,b\n', 3, "never closed"),
        ('id,note\n2,"open\n3,"b"\n', 2, "not closed properly"),
        (b"id,note\n1,caf\xe9\n", 2, "--encoding"),
        (b"id,caf\xe9\n1,2\n", 1, "--encoding"),
    ],
)
@pytest.mark.parametrize("split_bytes", [None, 1, 9])
def test_what_is_ambiguous_names_the_line_and_the_cause(content, line, cause, split_bytes):
    with pytest.raises(mr.JobFailed, match=cause) as raised:
        rows(content, split_bytes=split_bytes)
    assert f"in.csv:{line}\n" in str(raised.value)


def test_an_open_quote_cannot_swallow_rows_as_one_skipped_record():
    with pytest.raises(mr.JobFailed, match="never closed"):
        rows('a,b\n1,"x\n2,y\n3,z\n', skip_bad_records=9)


def test_a_field_may_be_long():
    long = "word\n" * 100_000
    assert rows(f'a,b\n1,"{long}"\n', buffer_bytes=1 << 16) == [{"a": "1", "b": long}]


@given(
    st.lists(st.tuples(st.text('a,;"\n\r é', min_size=1), st.text('b\t"\n ')), max_size=8),
    st.sampled_from(",;\t"),
    st.integers(1, 40),
    st.sampled_from([16, 1 << 22]),
    st.booleans(),
)
def test_what_python_writes_is_read_back(table, separator, size, buffer_bytes, packed):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("x", "y"), *table])
    content, name = text.getvalue().encode(), "in.csv.gz" if packed else "in.csv"
    found = rows(
        gzip.compress(content) if packed else content,
        name,
        split_bytes=size,
        buffer_bytes=buffer_bytes,
        csv={"quote": '"'} if separator == "\t" else {},
    )
    assert found == [{"x": x, "y": y} for x, y in table]
