"""Count each user's visits in a click log, leaving the JSON to the `jsonl` reader."""

import sessions


def mapper(source, click):
    yield click["user"], (click["ts"], click["url"])


reducer = sessions.reducer
