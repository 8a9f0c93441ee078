"""Reducers that sleep for each key: 400 keys from 160 records, and 8,000 keys from one record."""

import mapmill as mr
from benchmarks.jobs.sleeping import sleep


def keys_of_url(source, url):
    for key in range(int(url.rpartition("/")[2]), 400, 160):
        yield key, 1


def many_keys(source, line):
    for key in range(8000):
        yield key, 1


def total(key, ones):
    sleep(0.24)
    yield key, sum(ones)


def brief_total(key, ones):
    sleep(0.012)
    yield key, sum(ones)


job = mr.Job(mr.Step(keys_of_url, reducer=total))
expanded = mr.Job(mr.Step(many_keys, reducer=brief_total))
