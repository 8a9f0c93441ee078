"""Send every line to one key, and check that they arrive in order. Lines start with a serial."""


def mapper(source, line):
    yield "all", line


def reducer(key, lines):
    count = 0
    for line in lines:
        if int(line[:10]) != count:
            raise ValueError(f"expected line {count}, got {line!r}")
        count += 1
    yield key, count
