"""A map-only job in which every record takes the same time."""

import time


def mapper(source, url):
    time.sleep(0.15)
    yield url, 1
