"""Calls an HTTP API for each line, on the event loop."""

import aiohttp

import mapmill as mr

concurrency = 50


@mr.once
def client():
    return aiohttp.ClientSession()


async def mapper(source, name):
    async with client().get(f"{mr.param('api')}/{name}") as response:
        yield name, await response.text()
