"""List the objects that an s3:// input names, by the rules for local files."""

import glob
import re
from collections.abc import Sequence
from contextlib import suppress

from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import UsageError
from mapmill.spec.listing import (
    Pattern,
    is_hidden,
    refuse_tables,
    split_glob,
    table_markers_above,
    wildcard_matches,
)
from mapmill.spec.manifest import MANIFEST_NAME, PUBLISHING_NAME
from mapmill.storage.s3 import S3, S3Error, split_url

# Each folder's name with its slash, and then the object's.
_names_of = re.compile(r"[^/]*/|[^/]+").findall


def _matches(pattern: Pattern, names: Sequence[str], inside: bool) -> bool:
    """Whether the pattern names this path or, with `inside`, a folder in which it is visible."""
    if not pattern:
        return not names or (inside and not is_hidden("".join(names)))
    if not names:
        return pattern == ("**",)
    if pattern[0] == "**" and _matches(pattern[1:], names, inside):
        return True
    rest = pattern if pattern[0] == "**" else pattern[1:]
    return wildcard_matches(pattern[0], names[0]) and _matches(rest, names[1:], inside)


def _select(listed: list[Blob], folder: str, pattern: Pattern, inside: bool) -> list[Blob]:
    return [
        blob
        for blob in listed
        if not blob.location.endswith("/")
        and _matches(pattern, _names_of(blob.location.removeprefix(folder)), inside)
    ]


def _refuse_unpublished(argument: str, chosen: list[Blob], locations: set[str]) -> None:
    for marker in (each for each in locations if each.endswith(f"/{PUBLISHING_NAME}")):
        output = marker.removesuffix(PUBLISHING_NAME)
        if output + MANIFEST_NAME not in locations and any(
            b.location.startswith(output) for b in chosen
        ):
            raise UsageError(
                f"input {argument}: {output} is only partly published; finish its run with --resume"
            )


def objects_of(s3: S3, argument: str) -> tuple[list[Blob], list[str]]:
    """The objects in order, and the locations of those that no wildcard matched themselves."""
    key = split_url(argument)[1]
    if key and not key.endswith("/") and (blob := s3.stat(argument)):
        return [blob], []
    folder, pattern = argument.rstrip("/") + "/", Pattern()
    if not (listed := list(s3.under(folder))) and glob.has_magic(key):
        folder, pattern = split_glob(argument)
        listed = list(s3.under(folder))
    chosen = sorted(_select(listed, folder, pattern, inside=True), key=lambda blob: blob.location)
    locations = {blob.location for blob in listed}
    _refuse_unpublished(argument, chosen, locations)
    if not chosen and folder + MANIFEST_NAME not in locations:
        raise UsageError(f"input {argument} matches no objects")
    for log in (each for each in table_markers_above(folder) if is_s3(each)):
        # The user may have rights to the input's own prefix only.
        with suppress(S3Error):
            locations.update(blob.location for blob in s3.under(log))
    names = [blob.location for blob in chosen]
    for name in names:
        split_url(name)
    refuse_tables(argument, names, locations)
    matched = {blob.location for blob in _select(chosen, folder, pattern, inside=False)}
    return chosen, [name for name in names if name not in matched]
