"""Sort lines by their first ten characters."""

import mapmill as mr


def split_key(source, line):
    yield line[:10], line[10:]


job = mr.Job(mr.Step(mapper=split_key, total_order=True))
