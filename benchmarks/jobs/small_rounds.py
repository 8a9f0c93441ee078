"""Fifty rounds on little data."""

import mapmill as mr

ROUNDS = 50


def start(source, line):
    yield int(line.split()[0]), 1


def spread(node, weight):
    yield (node * 7 + 1) % 1000, weight


job = mr.Job(mr.Step(start), mr.Loop(mr.Step(spread, reducer=mr.sum), max_rounds=ROUNDS))
