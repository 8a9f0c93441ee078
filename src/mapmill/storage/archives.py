"""Pack files into a zip, and unpack it as it was packed."""

import os
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from mapmill.spec.errors import UsageError
from mapmill.spec.failure import SURROGATE
from mapmill.storage.local import naming


def write_zip(location: str, members: Iterable[tuple[str, Path]]) -> None:
    with (
        naming("write", location),
        zipfile.ZipFile(location, "w", strict_timestamps=False) as archive,
    ):
        for name, path in members:
            if SURROGATE.search(name):
                raise UsageError(f"{path} cannot be sent to workers: give it a name in UTF-8")
            archive.write(path, name)


def unzip(archive: str | os.PathLike[str], folder: str | os.PathLike[str], what: str) -> None:
    """Python's own `extractall` leaves scripts unable to run."""
    os.makedirs(folder, exist_ok=True)
    try:
        with zipfile.ZipFile(archive) as opened:
            for member in opened.infolist():
                path = opened.extract(member, folder)
                os.chmod(path, os.stat(path).st_mode | (member.external_attr >> 16) & 0o111)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise UsageError(f"{what} is not a readable zip file: {error}") from None
