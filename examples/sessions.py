"""Turn clicks (JSON Lines: user, ts, url) into sessions, written to a folder for each start day.

mr run examples/sessions.py clicks/ -o sessions --output-format jsonl --param gap=1800
"""

from datetime import UTC, datetime

import mapmill as mr

GAP_S = int(mr.param("gap", 1800))


def by_user(source, click):
    yield click["user"], click["ts"]


def sessions(user, times):
    start = end = next(times)
    clicks = 1
    for ts in times:
        if ts - end > GAP_S:
            yield None, {"user": user, "start": start, "end": end, "clicks": clicks}
            start, clicks = ts, 0
        end, clicks = ts, clicks + 1
    yield None, {"user": user, "start": start, "end": end, "clicks": clicks}


def day(key, session):
    return f"day={datetime.fromtimestamp(session['start'], UTC):%Y-%m-%d}"


job = mr.Job(mr.Step(by_user, reducer=sessions, sort_values=True), output_folder=day)
