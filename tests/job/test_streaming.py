"""Commands that speak Hadoop Streaming's protocol."""

import gzip
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mrjob.compat import translate_jobconf_for_all_versions
from services import require
from support import ROOT, cli, pairs_of, run_inline, tree, write

import mapmill as mr
from mapmill.columns import values
from mapmill.formats.lines import split_lines

BOOKS = ROOT / "examples/data/books"
MAP = '{ for (i = 1; i <= NF; i++) print $i "\\t" 1 }'
SUM = 'BEGIN { FS = OFS = "\\t" } NR > 1 && $1 "" != k { print k, n; n = 0 } { k = $1 ""; n += $2 } END { if (NR) print k, n }'
JAVA = """
    public class Job {
        public static void main(String[] role) {
            var in = new java.util.Scanner(System.in);
            var longest = new java.util.LinkedHashMap<String, Integer>();
            while (in.hasNext()) {
                String word = in.next();
                if (role[0].equals("map")) System.out.println(word.charAt(0) + "\\t" + word.length());
                else longest.merge(word, in.nextInt(), Math::max);
            }
            longest.forEach((letter, length) -> System.out.println(letter + "\\t" + length));
        }
    }
"""


def awk_job():
    return f"awk -f {write('map.awk', MAP)}", f"awk -f {write('scripts/sum.awk', SUM)}"


def java_job():
    require(shutil.which("javac"), "a JDK")
    subprocess.run(
        f"javac {write('Job.java', JAVA)} && jar cf job.jar Job.class", shell=True, check=True
    )
    return "java -cp job.jar Job map", "java -cp job.jar Job reduce"


@pytest.mark.parametrize("make", [awk_job, java_job])
@pytest.mark.slow
def test_the_result_is_that_of_the_pipeline_here_and_on_a_server(make, servers, request):
    mapper, reducer = make()
    pipeline = f"cat {BOOKS}/* | {mapper} | LC_ALL=C sort | {reducer}"
    expected = subprocess.check_output(pipeline, shell=True, text=True)
    call, user = (
        ["run", "--mapper", mapper, "--reducer", reducer, BOOKS],
        servers("embedded", request).user(),
    )
    assert cli(*call).stdout == user.cli(*call, "--on", "server").stdout == expected != ""


@pytest.mark.parametrize("options", [{}, {"buffer_bytes": 2000, "split_bytes": 300, "reducers": 3}])
def test_a_combiner_changes_nothing(options):
    mapper, reducer = map(mr.command, awk_job())
    files = {name: os.path.abspath(name) for name in ("map.awk", "scripts/sum.awk")}
    plain, combined = (
        pairs_of(mr.Step(mapper, combiner, reducer), str(BOOKS), files=files, **options)
        for combiner in (None, reducer)
    )
    assert plain == combined and (b"the", b"31") in plain


@given(
    st.lists(st.lists(st.sampled_from([b"", b"a", b"\xff\r"]), min_size=1, max_size=4), min_size=1),
    st.integers(1, 3),
)
def test_lines_are_split_at_the_right_tab(lines, count):
    pairs = split_lines(b"".join(b"\t".join(fields) + b"\n" for fields in lines), count)
    assert values.decode(pairs.keys) == [b"\t".join(fields[:count]) for fields in lines]
    assert values.decode(pairs.values) == [
        b"\t".join(fields[count:]) if fields[count:] else None for fields in lines
    ]


def test_bytes_pass_undecoded_and_sort_as_bytes():
    (
        write("in/a.csv", b"\xef\xbb\xbf\xff\t1\r\nb\t\t2\r\n\xc3\xa9\n"),
        write("in/b.gz", gzip.compress(b'b\t"0\n\nB\t\n\0')),
    )
    cli("run", "--reducer", "cat", "in", "-o", "out.txt")
    assert Path("out.txt").read_bytes() == b'\t\n\0\t\nB\t\nb\t\t2\nb\t"0\n\xc3\xa9\t\n\xff\t1\n'


def lines_of(step, text):
    run_inline(step, write("in", text), "out.txt", overwrite=True)
    return Path("out.txt").read_text().splitlines()


@pytest.mark.parametrize("sort_values", [False, True])
@pytest.mark.parametrize(
    "mapper", [mr.command("cat"), lambda _, line: [(line, None) if line == "b" else (None, line)]]
)
def test_a_reducer_gets_a_tab_after_every_key(mapper, sort_values):
    step = mr.Step(mapper, reducer=mr.command("cat -T"), sort_values=sort_values)
    assert lines_of(step, "b\na\n") == ["a^I", "b^I"]
    assert lines_of(step, "b\na\t1\nc\t\nb\tx\n") == ["a^I1", "b^I", "b^Ix", "c^I"]


@pytest.mark.parametrize("fields", [1, 2, 3])
def test_a_combiner_gets_a_tab_after_every_key_and_adds_none(fields):
    mapper, seen = mr.command("cat", key_fields=fields), os.path.abspath("seen")
    step = mr.Step(mapper, mr.command(["tee", seen]), mr.command("cat"))
    expected = ["a\t", "b\t1" + "\t" * (fields > 1), "c\t" + "\t" * (fields > 1)]
    assert lines_of(step, "b\t1\na\nc\t\n") == Path(seen).read_text().splitlines() == expected


def test_a_mapper_gets_its_lines_as_they_are():
    job = mr.Job(mr.Step(mr.command("cat")), mr.Step(mr.command("cat -T")))
    assert lines_of(job, "a\nb\t1\n") == ["a", "b^I1"]


def test_a_combiner_with_no_reducer_runs_on_the_sorted_lines():
    write("in/a", "b\t1\na\t2\n"), write("in/b", "b\t3\n")
    assert cli("run", "--mapper", "cat", "--combiner", awk_job()[1], "in").stdout == "a\t2\nb\t4\n"


@pytest.mark.parametrize("role", ["mapper", "reducer"])
def test_variables_have_their_old_names_too(role):
    lines = lines_of(mr.Step(**{role: mr.command("env")}), "x\n")
    found = dict(line.partition("=")[::2] for line in lines)
    names = [name for name in found if name.startswith("mapreduce_")]
    assert len(names) == (8 if role == "mapper" else 5)
    for name in names:
        spellings = translate_jobconf_for_all_versions(name.replace("_", "."))
        assert [found[each.replace(".", "_")] for each in spellings] == [found[name]] * 2
    assert found["mapred_task_partition"] == "0"
    assert found.get("map_input_file") == ("in" if role == "mapper" else None)


def test_key_fields_sort_and_partition_fields_group():
    write("a", "".join(f"{n % 7}\t{n % 5}\t{n}\n" for n in range(100, 0, -1)))
    cli(
        "run",
        "--reducer",
        "cat",
        "--key-fields",
        2,
        "--partition-fields",
        1,
        "-r",
        4,
        "a",
        "-o",
        "out",
    )
    parts = [
        [line.split()[:2] for line in text.splitlines()]
        for name, text in tree("out").items()
        if "part" in name
    ]
    assert (
        all(part == sorted(part) for part in parts)
        and max(map(len, parts)) < sum(map(len, parts)) == 100
    )
    assert sum(len({first for first, _ in part}) for part in parts) == 7


def test_variables_counters_and_names_that_are_no_code():
    script = 'echo "reporter:counter:g,n,2\nreporter:status:fine" >&2; echo "$mapreduce_map_input_file\t$mapreduce_task_ismap $my_name"'
    names = [write(f"in/{at} $(touch pwned);'", "`touch pwned`") for at in range(70)]
    done = cli(
        "run",
        "--mapper",
        f"sh {write('m.sh', script)}",
        "in",
        "--param",
        "my.name=$x",
        "-o",
        "out.txt",
        "--json",
    )
    assert Path("out.txt").read_text() == "".join(f"{name}\ttrue $x\n" for name in sorted(names))
    assert (
        json.loads(done.stdout)["counters"] == {"g.n": 140}
        and "fine" in done.stderr
        and "counter" not in done.stderr
    )
    assert not list(Path().rglob("pwned"))


@pytest.mark.parametrize(
    "script, expected",
    [
        ("head -n 1", "x\n"),
        ("exec <&-; echo closed", "closed\n"),
        ("yes | head -c 3000000 >&2; tail -n 1", "x\n"),
        ("yes y | head -n 2000000 | uniq; cat > /dev/null", "y\n"),
        ("(while echo chatter >&2; do sleep 0.01; done) & printf left", "left\n"),
    ],
)
def test_no_command_can_deadlock(script, expected, capfd):
    run_inline(
        mr.Step(mr.command(["sh", "-c", script])),
        write("a", "x\n" * 2_000_000),
        "out.txt",
        split_bytes=1 << 30,
    )
    assert Path("out.txt").read_text() == expected


@pytest.mark.parametrize(
    "options, status, words",
    [
        (
            ["--mapper", "sh -c 'seq 9000 >&2; echo last words >&2; exit 3'"],
            1,
            "exited with status 3",
        ),
        (["--mapper", "sh -c 'echo last words >&2; kill -9 $$'"], 1, "standard error:\nlast words"),
        (["--mapper", "no-such-program"], 1, "cannot start"),
        (["--mapper", "cat | sort"], 2, "sh -c"),
        (["--combiner", "sed s/x/y/", "--reducer", "cat"], 1, "must keep its keys"),
        (["--mapper", "cat", "--partition-fields", 2], 2, "partition fields"),
    ],
)
def test_what_goes_wrong_is_told(options, status, words):
    assert words in cli("run", *options, write("a", "x"), "-o", "out", status=status).stderr
    assert not os.path.exists("out")


def test_commands_and_python_functions_mix():
    job = mr.Job(
        mr.Step(lambda _, line: [(int(line), [line])], reducer=mr.command("cat")),
        mr.Step(lambda key, value: [(None, (key, value))]),
    )
    assert [value for _, value in pairs_of(job, write("a", "9\n10\n"))] == [
        (b"10", b'["10"]'),
        (b"9", b'["9"]'),
    ]


def test_a_changed_script_is_not_resumed():
    call = ["run", "--reducer", f"sh {write('r.sh', 'exit 1')}", write("a", "x"), "-o", "out"]
    cli(*call, status=1), write("r.sh", "cat")
    assert "r.sh has changed" in cli(*call, "--resume", status=2).stderr


@pytest.mark.parametrize(
    "command", ["sh {}/m.sh", "sh -c 'sh ./m.sh|cat'", "python3 m.py", "python3 {}/m.py"]
)
@pytest.mark.slow
def test_an_edited_script_is_not_taken_from_the_cache(command):
    write("a", "x"), write("m.py", "import helper")
    for text in ("old", "newer"):
        write("m.sh", f"echo {text}"), write("helper.py", f"print({text!r})")
        call = [
            "run",
            "--mapper",
            command.format(os.getcwd()),
            "--reducer",
            "cat",
            "a",
            "--incremental",
        ]
        assert cli(*call).stdout == f"{text}\t\n"


def test_a_mended_reducer_goes_on_with_keep():
    call = [
        "run",
        "--reducer",
        f"sh {write('r.sh', 'exit 1')}",
        write("a", "x"),
        "-o",
        "out.txt",
        "-r",
        3,
    ]
    assert "--keep 1" in cli(*call, status=1).stderr
    write("r.sh", "wc -l")
    assert "Resumed from" in cli(*call, "--resume", "--keep", 1).stderr
    assert Path("out.txt").read_text().split() == ["1"]
