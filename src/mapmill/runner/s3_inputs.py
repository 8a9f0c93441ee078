"""List the objects that an s3:// input names, by the rules for local files."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from mapmill.spec.blob import Blob
from mapmill.spec.errors import UsageError
from mapmill.spec.manifest import HIDDEN, MANIFEST_NAME, PUBLISHING_NAME
from mapmill.storage.s3 import S3, split_url


def _matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the pattern names this path, or a folder from which nothing hidden leads to it."""
    if not pattern:
        return not any(name.startswith(HIDDEN) for name in names)
    if not names:
        return False
    visible = not names[0].startswith(HIDDEN) or pattern[0].startswith(HIDDEN)
    if pattern[0] == "**":
        return _matches(pattern[1:], names) or (visible and _matches(pattern, names[1:]))
    return visible and fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:])


def _select(argument: str, listed: list[Blob], folder: str, pattern: list[str]) -> list[Blob]:
    locations = {blob.location for blob in listed}
    chosen = [
        blob
        for blob in listed
        if not blob.location.endswith("/")
        and _matches(pattern, blob.location.removeprefix(folder).split("/"))
    ]
    for marker in (each for each in locations if each.endswith(f"/{PUBLISHING_NAME}")):
        output = marker.removesuffix(PUBLISHING_NAME)
        if output + MANIFEST_NAME not in locations and any(
            b.location.startswith(output) for b in chosen
        ):
            raise UsageError(
                f"input {argument}: {output} is only partly published; finish its run with --resume"
            )
    return sorted(chosen, key=lambda blob: blob.location)


def objects_of(s3: S3, argument: str) -> list[Blob]:
    key = split_url(argument)[1]
    if key and not key.endswith("/") and (blob := s3.stat(argument)):
        return [blob]
    folder = argument.rstrip("/") + "/"
    listed = list(s3.under(folder))
    found = _select(argument, listed, folder, [])
    if not listed and (wildcard := re.search(r"[*?\[]", key)):
        folder = argument[: len(argument) - len(key) + key.rfind("/", 0, wildcard.start()) + 1]
        pattern = argument.removeprefix(folder).rstrip("/").split("/")
        found = _select(argument, list(s3.under(folder)), folder, pattern)
    if not found and not any(blob.location == folder + MANIFEST_NAME for blob in listed):
        raise UsageError(f"input {argument} matches no objects")
    for blob in found:
        split_url(blob.location)
    return found
