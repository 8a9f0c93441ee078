"""Score each word in each file: its share of the file, times the log of how rare it is elsewhere.

mr run examples/tfidf.py books/ -o scores.jsonl
"""

import math
import re

import mapmill as mr


def words(source, line):
    for word in re.findall(r"\w+", line.lower()):
        yield (word, source), 1


def by_file(word_in_file, count):
    yield word_in_file[1], count


def by_word(word_in_file, count):
    word, source = word_in_file
    yield word, (source, count)


def score(word, counts):
    lengths, counts = mr.side("lengths"), list(counts)
    rarity = math.log(len(lengths) / len(counts))
    for source, count in counts:
        yield (word, source), count / lengths[source] * rarity


job = mr.Job(
    mr.Step(words, reducer=mr.sum, name="counts"),
    mr.Step(by_file, reducer=mr.sum, name="lengths"),
    mr.Step(by_word, reducer=score, input="counts", side="lengths"),
)
