"""Count each user's visits in a click log, parsing the JSON in the mapper."""

import json
from itertools import pairwise

GAP_S = 30 * 60


def mapper(source, line):
    click = json.loads(line)
    yield click["user"], (click["ts"], click["url"])


def reducer(user, clicks):
    gaps = sum(later[0] - earlier[0] > GAP_S for earlier, later in pairwise(sorted(clicks)))
    yield user, gaps + 1
