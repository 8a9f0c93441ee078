"""Stored objects, and lists of them."""

import posixpath
from collections.abc import Iterable

from msgspec import Struct, msgpack


class Blob(Struct, frozen=True, array_like=True):
    """A stored object. Reads fail if it no longer has this version."""

    location: str
    size: int
    version: str = ""


def encode_listing(blobs: Iterable[Blob], folder: str) -> bytes:
    """A stage's manifest: the files that it wrote, named relative to the manifest's folder."""
    return msgpack.encode([(blob.location.removeprefix(f"{folder}/"), blob.size) for blob in blobs])


def decode_listing(data: bytes, manifest: Blob) -> list[Blob]:
    folder = posixpath.dirname(manifest.location)
    listed = msgpack.decode(data, type=list[tuple[str, int]])
    return [Blob(f"{folder}/{name}", size) for name, size in listed]
