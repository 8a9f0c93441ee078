"""Unpack a zip as it was packed."""

import os
import zipfile


def unzip(archive: str | os.PathLike[str], folder: str | os.PathLike[str]) -> None:
    """Raises zipfile.BadZipFile. Python's own `extractall` leaves scripts unable to run."""
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            path = opened.extract(member, folder)
            os.chmod(path, os.stat(path).st_mode | (member.external_attr >> 16) & 0o111)
