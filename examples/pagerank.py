"""Rank pages (lines of `page target`) until no rank moves by more than a tolerance.

    mr run examples/pagerank.py links.txt -o ranks --param tolerance=1e-6

Nothing has to fit in memory but one page's links. A page with no links passes its rank to nobody.
"""

import mapmill as mr

TOLERANCE = float(mr.param("tolerance", 1e-6))


def links(source, line):
    page, target = line.split()
    yield page, target
    yield target, None


def start(page, targets):
    yield page, (1.0, [target for target in targets if target is not None])


def spread(page, state):
    yield page, state
    rank, targets = state
    for target in targets:
        yield target, rank / len(targets)


def gather(page, received):
    total = 0.0
    for item in received:
        if isinstance(item, float):
            total += item
        else:
            old_rank, targets = item
    rank = 0.15 + 0.85 * total
    mr.increment("moved", abs(rank - old_rank) > TOLERANCE)
    yield page, (rank, targets)


def rank_only(page, state):
    yield page, state[0]


job = mr.Job(
    mr.Step(links, reducer=start),
    mr.Loop(mr.Step(spread, reducer=gather), until_zero="moved", max_rounds=200),
    mr.Step(rank_only),
)
