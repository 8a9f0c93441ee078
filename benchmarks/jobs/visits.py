"""Add up what was spent in each shop."""

import mapmill as mr


def mapper(source, row):
    yield row["shop"], row["cents"]


reducer = mr.sum
