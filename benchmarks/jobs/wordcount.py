"""Count words with the built-in sum."""

import mapmill as mr


def mapper(source, line):
    for word in line.split():
        yield word, 1


reducer = mr.sum
