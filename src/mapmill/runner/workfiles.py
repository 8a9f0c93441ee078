"""Free and check a run's work files, on a disk or on S3."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence

from xxhash import xxh3_64

from mapmill.spec.blob import Blob, is_s3
from mapmill.storage.anywhere import RoutingStore
from mapmill.storage.local import os_errors
from mapmill.storage.renames import sync


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def free(store: RoutingStore, locations: Sequence[str]) -> None:
    """All lie in one place. A location that ends in a slash is a folder."""
    if not locations or not is_s3(locations[0]):
        for location in locations:
            remove(location)
        return
    files = [location for location in locations if not location.endswith("/")]
    for folder in set(locations) - set(files):
        store.s3.abort_uploads(folder)
        files += (blob.location for blob in store.s3.under(folder))
    store.s3.delete(files)


def sync_all(files: Sequence[Blob]) -> None:
    """Until publishing begins, a part that a power cut has damaged is found and made again."""
    for file in files:
        if not is_s3(file.location):
            with os_errors("write", file.location):
                sync(file.location)


def first_damaged(
    store: RoutingStore, folder: str, files: Mapping[Blob, int | None], read: bool
) -> Blob | None:
    """Files come with their checksums. S3 checks what it stores, so nothing is read there."""
    if is_s3(folder):
        sizes = {blob.location: blob.size for blob in store.s3.under(f"{folder}/")}
        return next((blob for blob in files if sizes.get(blob.location) != blob.size), None)
    for blob, checksum in files.items():
        if not os.path.isfile(blob.location) or os.path.getsize(blob.location) != blob.size:
            return blob
        if read and checksum is not None:
            with os_errors("read", blob.location), open(blob.location, "rb") as file:
                if int(hashlib.file_digest(file, xxh3_64).hexdigest(), 16) != checksum:
                    return blob
    return None
