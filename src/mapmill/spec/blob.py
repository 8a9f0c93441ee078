"""Stored objects, and lists of them."""

import hashlib
import posixpath
from collections.abc import Iterable

from msgspec import Struct, msgpack

from mapmill.spec.errors import Damaged


class Blob(Struct, frozen=True, array_like=True, gc=False):
    """A stored object. Reads fail if it no longer has this version."""

    location: str
    size: int
    version: str = ""


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def _manifest_name(data: bytes) -> str:
    return f"manifest-{hashlib.sha256(data).hexdigest()[:16]}"


def encode_listing(blobs: Iterable[Blob], folder: str) -> tuple[Blob, bytes]:
    """A stage's manifest: the files that it wrote, relative to its folder.

    It is named by its content, so one name never means two lists, and damage shows.
    """
    names = [(blob.location.removeprefix(f"{folder}/"), blob.size) for blob in blobs]
    data = msgpack.encode(names)
    return Blob(f"{folder}/{_manifest_name(data)}", len(data)), data


def decode_listing(data: bytes, manifest: Blob) -> list[Blob]:
    folder, name = posixpath.split(manifest.location)
    if name != _manifest_name(data):
        raise Damaged(manifest.location, "is corrupt: its checksum does not match")
    listed = msgpack.decode(data, type=list[tuple[str, int]])
    return [Blob(f"{folder}/{name}", size) for name, size in listed]
