"""Print matching lines with their file, in input order. With no reducer there is no shuffle.

mr run examples/grep.py logs/ --param 'pattern=time(out|d out)'
"""

import re

import mapmill as mr

PATTERN = re.compile(mr.param("pattern"))


def mapper(source, line):
    if PATTERN.search(line):
        mr.increment("matches")
        yield source, line
