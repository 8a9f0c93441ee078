"""MRJob classes give the same lines under Mapmill as under mrjob itself."""

import gzip
import json
import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mrjob.protocol import StandardJSONProtocol
from support import cli, job_file, write

from mapmill.job.adapters.mrjob import _json_line, _round_trip

HEAD = """
import os
from mrjob.compat import jobconf_from_env
from mrjob.job import MRJob
from mrjob.protocol import *
from mrjob.step import *

class Base(MRJob):
    def words(self, _, line):
        for word in line.split():
            yield word, 1

    def add(self, key, values):
        yield key, sum(values)

    def listed(self, key, values):
        yield key, list(values)

class Job(Base):
"""
JOBS = {
    "combiner and counters": """
        def mapper(self, _, line):
            self.increment_counter("in,put", "lines"), self.set_status("busy")
            return self.words(_, line)
        combiner = reducer = Base.add
    """,
    "JSON round trip and order": """
        def mapper(self, _, line):
            for key in (len(line), (line[:1], 1), {"a": (1,)}, None, True, 2.5, -1):
                yield [key, {1: (line[:2],)}]
        def combiner(self, key, values):
            yield from ((key, value) for value in values)
        def reducer(self, key, values):
            yield repr(key), repr(list(values))
    """,
    "three steps": """
        def flip(self, word, count):
            yield count, word
        def steps(self):
            return [MRStep(mapper=self.words, reducer=self.add), MRStep(reducer=lambda k, v: self.flip(k, sum(v))), MRStep(reducer=self.listed)]
    """,
    "hooks": """
        def mapper_init(self):
            self.seen = 0
            yield "begun", 0
        def mapper(self, _, line):
            self.seen += 1
        def mapper_final(self):
            yield "lines", self.seen
        def reducer_init(self):
            self.kept = []
        def reducer(self, key, values):
            self.kept.append((key, sum(values)))
        def reducer_final(self):
            return self.kept
    """,
    "combiner hooks": """
        mapper, reducer = Base.words, Base.add
        def combiner_init(self):
            self.total = 0
        def combiner(self, key, values):
            self.total += sum(values)
            self.increment_counter("g", "zero", 0)
        def combiner_final(self):
            yield "all", self.total
    """,
    "mapper_raw": """
        def mapper_raw(self, path, uri):
            yield os.path.basename(uri), os.path.getsize(path)
        reducer = Base.add
    """,
    "commands and filters": """
        def steps(self):
            return [
                MRStep(mapper_cmd="tr a-z A-Z"),
                MRStep(mapper_pre_filter="grep -a T", mapper=self.words, reducer_pre_filter="grep -v THE", reducer=self.add),
                MRStep(reducer_cmd="cut -c 2-"),
            ]
    """,
    "protocols": """
        INPUT_PROTOCOL, INTERNAL_PROTOCOL, OUTPUT_PROTOCOL = BytesValueProtocol, PickleProtocol, ReprValueProtocol
        def mapper(self, _, line):
            yield len(line) % 2, {line}
        def reducer(self, key, values):
            yield None, (key, sorted(set().union(*values)))
    """,
    "SORT_VALUES": """
        SORT_VALUES = True
        def mapper(self, _, line):
            return ((len(word) % 2, [len(word) * 5, word]) for word in line.split())
        reducer = Base.listed
    """,
    "the input file": """
        def mapper(self, _, line):
            yield os.environ["map_input_file"], os.environ["mapreduce_map_input_file"]
    """,
    "a command's input file, and lines with no tab": """
        def steps(self):
            return [MRStep(mapper_cmd="printenv map_input_file", reducer_cmd="cat -T")]
    """,
    "files, jobconf and arguments": """
        FILES, JOBCONF = ["data/stop.txt#stop"], {"my.setting": "job"}
        def configure_args(self):
            super().configure_args()
            self.add_passthru_arg("--least", type=int)
            self.add_file_arg("--more")
        def prepare(self):
            self.stop = open("stop").read().split() + open(self.options.more).read().split()
            self.name = os.path.basename(jobconf_from_env("map.input.file"))
        def first(self, _, line):
            for word in line.split():
                if word not in self.stop and len(word) >= self.options.least:
                    yield self.name, 1
        def mark(self, key, values):
            yield key + jobconf_from_env("my.setting"), values if isinstance(values, int) else sum(values)
        def steps(self):
            return [MRStep(mapper_init=self.prepare, mapper=self.first, reducer=self.mark), MRStep(mapper=self.mark, jobconf={"my.setting": "step"})]
    """,
}
ARGUMENTS = {"files, jobconf and arguments": ["--least", "3", "--more", "more.txt"]}
INPUTS = ["a.txt", "b.txt.gz", "empty.txt"]


def save(body):
    (
        write("a.txt", b'the cat sat\r\non the mat\n\ncaf\xe9 tea "q"\n10 9 Z\n'),
        write("empty.txt", ""),
    )
    write("b.txt.gz", gzip.compress("the thé end\ttab\nthe".encode()))
    write("code/data/stop.txt", "the"), write("more.txt", "cat")
    return write(
        "code/job.py",
        HEAD
        + textwrap.indent(textwrap.dedent(body), "    ")
        + "\nif __name__ == '__main__':\n    Job.run()\n",
    )


def under_mrjob(inputs, arguments=()):
    """Its parts in order, which its own printing does not keep."""
    command = [
        sys.executable,
        "code/job.py",
        "-r",
        "local",
        "--no-conf",
        "--no-bootstrap-mrjob",
        "--python-bin",
        sys.executable,
    ]
    done = subprocess.run(
        [*command, "--num-cores=1", "-o", "theirs", *inputs, *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "TMPDIR": os.getcwd()},
    )
    assert done.returncode == 0, done.stderr
    return subprocess.check_output("cat theirs/part-*", shell=True, text=True), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_same_lines_in_the_same_order(name):
    arguments = ARGUMENTS.get(name, [])
    done = cli("run", save(JOBS[name]), *INPUTS, "-r", 2, "--json", "--", *arguments)
    expected, said = under_mrjob(INPUTS, arguments)
    assert done.stdout == expected != ""
    for counter, count in json.loads(done.stderr.splitlines()[-1])["counters"].items():
        assert "\t{}\n\t\t{}={}\n".format(*counter.split("."), count) in said


@pytest.mark.parametrize("combiner", ["None", "Base.add"])
def test_odd_pairs_after_many_plain_ones(combiner):
    job = save(f"""
        def mapper_init(self):
            self.odd = [[["a"], 1], (1, 1), ("1", True), (None, 2.5), ("\\x7f", 1), ("[1]", 1), ((1,), 1)]
        def mapper(self, _, line):
            for word in line.split():
                yield word, 1
            if line == "odd":
                yield from self.odd
        combiner, reducer = {combiner}, Base.add
    """)
    write("long.txt", 'plain "words" é Z\n' * 3000 + "odd\n" + "more\n" * 100)
    assert cli("run", job, "long.txt").stdout == under_mrjob(["long.txt"])[0]


def test_empty_input_has_one_map_task():
    job = save("def mapper_final(self): yield 'tasks', 1\nreducer = Base.add")
    assert cli("run", job, "empty.txt").stdout == under_mrjob(["empty.txt"])[0] == '"tasks"\t1\n'


@pytest.mark.parametrize("name", ["files, jobconf and arguments", "SORT_VALUES", "mapper_raw"])
@pytest.mark.slow
def test_on_a_server(name, servers, request):
    call, more = ["run", save(JOBS[name]), *INPUTS], ["--", *ARGUMENTS.get(name, [])]
    assert (
        servers("embedded", request).user().cli(*call, "--on", "server", *more).stdout
        == cli(*call, *more).stdout
    )


@pytest.mark.parametrize(
    "body, more, status, words",
    [
        ("def spark(self, a, b): pass", [], 2, "SparkStep"),
        ("def steps(self): return [JarStep(jar='x.jar')]", [], 2, "JarStep"),
        ("mapper = Base.words\nHADOOP_INPUT_FORMAT = 'x'", [], 2, "HADOOP_INPUT_FORMAT"),
        ("mapper = Base.words", ["--", "--nope"], 2, "--nope"),
        ("def mapper(self, _, line): yield 1, 1 / len(line)", [], 1, "a.txt:3"),
    ],
)
def test_what_cannot_run_is_named(body, more, status, words):
    assert words in cli("run", save(body), "a.txt", *more, status=status).stderr


def test_other_jobs_take_no_arguments():
    assert (
        "--param"
        in cli("run", job_file("reducer = None"), write("a", ""), "--", "-x", status=2).stderr
    )


def test_hooks_do_not_run_for_empty_partitions_and_a_changed_file_counts():
    body = """
        def files(self): return [os.path.abspath(os.path.dirname(__file__) + "/../more.txt")]
        def mapper(self, _, line): yield "key", open("more.txt").read()
        def reducer(self, key, values): self.last = max(values)
        def reducer_final(self): yield "last", self.last
    """
    call = ["run", save(body), "a.txt", "-r", 3, "--incremental"]
    assert cli(*call).stdout == '"last"\t"cat"\n'
    write("more.txt", "dog")
    assert cli(*call).stdout == '"last"\t"dog"\n'


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.tuples(inner, inner), max_leaves=6))
def test_the_shortcuts_write_and_read_as_json_does(value):
    assert _json_line(value, value) == StandardJSONProtocol().write(value, value)
    assert repr(_round_trip(value)) == repr(json.loads(json.dumps(value)))
