"""Cluster points (lines of numbers) with k-means, starting from k points chosen by hash.

mr run examples/kmeans.py points/ --param k=3
"""

import heapq
import math

import mapmill as mr

K = int(mr.param("k"))


def parse(source, line):
    yield None, tuple(map(float, line.split()))


def shuffled(key, point):
    yield None, (hash(point), point)


def first_centres(key, candidates):
    return enumerate(point for _, point in heapq.nlargest(K, candidates))


def nearest(key, point):
    centres = mr.side("centres")
    yield min(centres, key=lambda number: (math.dist(centres[number], point), number)), (1, *point)


def add(number, weighted):
    total = next(weighted)
    for item in weighted:
        total = tuple(map(sum, zip(total, item, strict=True)))
    yield number, total


def move(number, weighted):
    [(_, (count, *sums))] = add(number, weighted)
    centre = tuple(total / count for total in sums)
    mr.increment("moved", math.dist(centre, mr.side("centres")[number]) > 1e-9)
    yield number, centre


job = mr.Job(
    mr.Step(parse, name="points"),
    mr.Step(shuffled, mr.top(K), first_centres, name="centres"),
    mr.Loop(
        mr.Step(nearest, add, move, input="points", side="centres", name="centres"),
        until_zero="moved",
        max_rounds=100,
    ),
)
