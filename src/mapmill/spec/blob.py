"""The address of a stored object, which every other message builds on."""

from msgspec import Struct


class Blob(Struct, frozen=True, array_like=True, gc=False):
    """A stored object. Reads fail if it no longer has this version."""

    location: str
    size: int
    version: str = ""


def is_s3(location: str) -> bool:
    return location.startswith("s3://")
