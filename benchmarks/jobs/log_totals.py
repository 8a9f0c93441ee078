"""Bytes served for each status and hour, from web logs that the mapper parses."""

import json

import mapmill as mr


def mapper(source, line):
    hit = json.loads(line)
    yield (hit["status"], hit["ts"] // 3600), hit["bytes"]


reducer = mr.sum
input_format = "lines"
