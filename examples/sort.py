"""Sort lines, as `LC_ALL=C sort` does. The parts are in order too.

mr run examples/sort.py lines.txt -o sorted.txt
"""

import mapmill as mr


def by_line(source, line):
    yield line, None


job = mr.Job(mr.Step(by_line, total_order=True))
