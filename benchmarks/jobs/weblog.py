"""Add up the bytes that a web server has sent, by day and path."""

import re

import mapmill as mr

REQUEST = re.compile(r'\S+ \S+ \S+ \[([^:]+):[^\]]+\] "\S+ ([^ ?]+)[^"]*" \d+ (\d+)')


def mapper(source, line):
    if found := REQUEST.match(line):
        day, path, size = found.groups()
        yield (day, path), int(size)


reducer = mr.sum
