"""A job with a shuffle in which every record takes the same time."""

import time


def mapper(source, url):
    time.sleep(0.15)
    yield url, 1


def reducer(url, counts):
    yield url, sum(counts)
