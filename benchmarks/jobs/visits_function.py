"""As `visits`, with a function that reads JSON Lines."""

import json

import mapmill as mr


def input_format(source, stream):
    return map(json.loads, stream)


def mapper(source, row):
    yield row["shop"], row["cents"]


reducer = mr.sum
