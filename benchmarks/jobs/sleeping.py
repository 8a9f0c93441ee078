"""A mapper that sleeps for each record, and `sleep`, with which any job notes when it was busy."""

import os
import time

import mapmill as mr

CALLS, SLEEP_S = 160, 0.6
# Names the file in which each call leaves its start and end.
CALLS_VARIABLE = "BENCHMARK_CALLS"


def sleep(seconds=SLEEP_S):
    started_s = time.time()
    time.sleep(seconds)
    with open(os.environ[CALLS_VARIABLE], "a") as calls:
        calls.write(f"{started_s} {time.time()}\n")


def fetch(source, record):
    sleep()
    yield record["url"] if isinstance(record, dict) else record, 1


def words(source, line):
    for word in line.split():
        yield None, word


job = mr.Job(mr.Step(fetch))
# A loop stores the pairs of the step before it.
stored = mr.Job(mr.Step(words), mr.Loop(mr.Step(fetch), max_rounds=1))
