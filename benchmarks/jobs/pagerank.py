"""Ten rounds of PageRank. A line is `page<TAB>target`; every page has links in and out."""

import mapmill as mr

ROUNDS = 10
FIRST_RANK = 1.0


def edge(source, line):
    page, target = line.split("\t")
    yield int(page), int(target)


def shares(targets, rank):
    share = rank / len(targets)
    for target in targets:
        yield target, share


def damped(total):
    return 0.15 + 0.85 * total


def collect(page, targets):
    yield page, tuple(targets)


def start(page, targets):
    yield page, FIRST_RANK


def spread(page, targets):
    return shares(targets, mr.side("ranks")[page])


def gather(page, received):
    yield page, damped(sum(received))


job = mr.Job(
    mr.Step(name="links", mapper=edge, reducer=collect),
    mr.Step(name="ranks", mapper=start),
    mr.Loop(
        mr.Step(
            name="ranks",
            input="links",
            side="ranks",
            mapper=spread,
            combiner=mr.sum,
            reducer=gather,
        ),
        max_rounds=ROUNDS,
    ),
)
