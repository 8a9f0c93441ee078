"""List the files in which each word occurs.

mr run examples/inverted_index.py books/ -o index.jsonl
"""

import re

import mapmill as mr


def mapper(source, line):
    for word in re.findall(r"\w+", line.lower()):
        yield word, source


combiner = mr.distinct


def reducer(word, sources):
    yield word, sorted(set(sources))
