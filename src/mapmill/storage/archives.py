"""Write and extract zip files of code and side files, keeping their execute permissions."""

import os
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from mapmill.spec.errors import UsageError
from mapmill.spec.failure import SURROGATE
from mapmill.storage.local import os_errors

# With a fixed time, equal files give an equal zip, which need not be uploaded twice.
_FIXED_TIME = (2000, 1, 1, 0, 0, 0)


def write_zip(location: str, members: Iterable[tuple[str, Path]]) -> None:
    with (
        os_errors("write", location),
        zipfile.ZipFile(location, "w") as archive,
    ):
        for name, path in members:
            if SURROGATE.search(name):
                raise UsageError(f"{path} cannot be sent to workers: give it a name in UTF-8")
            member = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            member.date_time = _FIXED_TIME
            with archive.open(member, "w") as sink:
                if not member.is_dir():
                    with os_errors("read", str(path)), path.open("rb") as source:
                        shutil.copyfileobj(source, sink)


def unzip(
    archive: str | os.PathLike[str] | BinaryIO, folder: str | os.PathLike[str], what: str
) -> None:
    """Python's own `extractall` leaves scripts unable to run."""
    os.makedirs(folder, exist_ok=True)
    try:
        with zipfile.ZipFile(archive) as opened:
            for member in opened.infolist():
                path = opened.extract(member, folder)
                os.chmod(path, os.stat(path).st_mode | (member.external_attr >> 16) & 0o111)
    except Exception as error:  # Each way of compressing has errors of its own.
        if isinstance(error, OSError) and error.errno:
            raise
        raise UsageError(f"{what} is not a readable zip file: {error}") from None
