"""Count words.

mr run examples/wordcount.py books/ -o out
"""

import re

import mapmill as mr

WORD = re.compile(r"[^\W\d_]+")


def mapper(source, line):
    for word in WORD.findall(line):
        yield word, 1


reducer = mr.sum
