"""Count words with a combiner and a reducer written in Python."""

import wordcount

mapper = wordcount.mapper


def reducer(word, counts):
    yield word, sum(counts)


combiner = reducer
