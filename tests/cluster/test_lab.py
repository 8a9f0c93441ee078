"""The seven checks of MIT's MapReduce lab, as we understand them, on a coordinator with workers."""

import os
import random
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from coordinators import Cluster
from support import job_file, tree, wait_until, write

pytestmark = pytest.mark.slow

RNG = random.Random(1)
TEXTS = {f"in/{at}.txt": " ".join(f"w{RNG.randrange(400)}" for _ in range(2000)) for at in range(8)}
COUNTS = sorted(
    f"{word} {count}" for word, count in Counter(" ".join(TEXTS.values()).split()).items()
)
HELPERS = """
    import glob, os, random, time

    def mark(name):
        open(f"mark-{name}-{os.getpid()}-{time.time_ns()}", "w").close()

    def meet(name):
        "Wait until another process is in here too."
        mark(name)
        while len({path.split("-")[2] for path in glob.glob(f"mark-{name}-*")}) < 2:
            time.sleep(0.02)

    def mapper(source, text):
        before_map(source)
        return [(word, 1) for word in text.split()]

    def reducer(word, ones):
        before_reduce(word)
        yield word, sum(ones)

    before_map = before_reduce = lambda _: None
"""


@pytest.fixture
def lab(start):
    def run(code, workers=3):
        for path, text in TEXTS.items():
            write(path, text)
        job_file(textwrap.dedent(HELPERS) + textwrap.dedent(code))
        cluster = Cluster(start)
        started = [cluster.worker() for _ in range(workers)]
        options = ["--input-format", "files", "--output-format", "mr-out", "-r", 10]
        return [cluster.coordinator("job.py", "in", "-o", "out", *options), *started]

    return run


def lines():
    return sorted(
        line for part in Path("out").glob("mr-out-*") for line in part.read_text().splitlines()
    )


def finished(processes):
    for process in processes:
        process.finish()
    return lines()


def test_word_count(lab):
    assert finished(lab("")) == COUNTS
    assert sorted(os.listdir("out")) == ["_SUCCESS", *(f"mr-out-{at}" for at in range(10))]


def test_indexer(lab):
    found = finished(
        lab("""
        def mapper(source, text):
            return [(word, source) for word in set(text.split())]

        def reducer(word, sources):
            yield word, ",".join(sources)
    """)
    )
    words = {line.split()[0] for line in COUNTS}
    assert found == sorted(
        f"{word} {','.join(p for p, text in TEXTS.items() if word in text.split())}"
        for word in words
    )


@pytest.mark.parametrize("phase", ["map", "reduce"])
def test_two_workers_are_in_a_phase_at_once(lab, phase):
    assert finished(lab(f"before_{phase} = lambda _: meet('{phase}')", workers=2)) == COUNTS
    assert len({path.name.split("-")[2] for path in Path().glob("mark-*")}) == 2


def test_no_map_runs_twice_when_nothing_fails(lab):
    code = "def before_map(source): mark('map'); time.sleep(random.uniform(2, 5))"
    assert finished(lab(code, workers=4)) == COUNTS
    assert len(list(Path().glob("mark-*"))) == len(TEXTS)


def test_the_output_is_final_when_the_first_process_exits(lab):
    processes = lab("def before_reduce(word): time.sleep(3 if word == 'w7' else 0)")
    wait_until(lambda: any(process.poll() is not None for process in processes), 120)
    at_first_exit = tree("out")
    assert finished(processes) == COUNTS and tree("out") == at_first_exit


def test_a_third_of_calls_exit_and_a_third_stall(lab):
    found = finished(
        lab("""
        def before_map(name):
            mark(f"call{name[3]}")
            luck = random.Random(f"{name} {len(glob.glob(f'mark-call{name[3]}-*'))}")
            if (draw := luck.random()) < 1 / 3:
                mark("exit")
                os._exit(1)
            if draw < 2 / 3:
                mark("stall")
                time.sleep(luck.uniform(0, 10))

        def mapper(source, text):
            before_map(source)
            return [(f"key{key}", source) for key in "abcd"]

        def reducer(key, sources):
            before_map(key)
            yield key, ",".join(sources)
    """)
    )
    assert found == [f"key{key} {','.join(TEXTS)}" for key in "abcd"]
    assert list(Path().glob("mark-exit*")) and list(Path().glob("mark-stall*"))
