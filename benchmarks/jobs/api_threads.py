"""Calls an HTTP API for each line, on threads."""

import urllib3

import mapmill as mr

concurrency = 50


@mr.once
def client():
    return urllib3.PoolManager(maxsize=concurrency)


def mapper(source, name):
    yield name, client().request("GET", f"{mr.param('api')}/{name}").data.decode()
