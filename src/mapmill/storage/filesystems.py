"""List and read the stores that fsspec knows, such as az://, gs:// and hf://."""

import gzip
import os
import re
import shutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged, StorageError, UsageError, needing
from mapmill.spec.units import MB
from mapmill.spec.urls import Url
from mapmill.storage.http import TRANSIENT_STATUSES, Transient, retry_request

with needing("remote", "reading a URL other than http(s):// or s3://"):
    import fsspec
    from fsspec.asyn import AsyncFileSystem, sync
    from fsspec.registry import known_implementations

T = TypeVar("T")
# What changes with a file's content: on Google Cloud, Azure, Hugging Face, and file servers.
_VERSION_KEYS = ("generation", "etag", "ETag", "blob_id", "xet_hash", "mtime")
# By name, so that no back end is imported: Python's, Azure's, aiohttp's and httpx's.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError"),
    *("ServiceRequestError", "ServiceResponseError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError"),
    "TransportError",
}


def _require_back_end(url: Url) -> None:
    try:
        fsspec.get_filesystem_class(url.scheme)
    except ValueError:
        raise UsageError(f"input {url.name}: fsspec knows no {url.scheme}://") from None
    except ImportError as error:
        package = known_implementations[url.scheme]["class"].partition(".")[0]
        # fsspec's own back ends lack some other package, which its message names.
        advice = error if package == "fsspec" else f"pip install {package}"
        raise UsageError(f"reading {url.scheme}:// needs another package: {advice}") from None


def _is_transient(error: Exception) -> bool:
    holders = error, getattr(error, "response", None)
    statuses = [getattr(h, name, None) for h in holders for name in ("status_code", "code")]
    return any(status in TRANSIENT_STATUSES for status in statuses) or any(
        kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__
    )


def _reason(error: Exception, url: Url) -> str:
    """The first line of a back end's message, which may quote our URL or a signed one."""
    text = re.sub(r"(://\S*?)\?\S+", r"\1", str(error).strip().partition("\n")[0])
    for secret in url.secrets:
        text = text.replace(secret, "***")
    return text or type(error).__name__


def _call(url: Url, request: Callable[[Any, str], T]) -> T | None:
    """Make a request of the URL's file system and path, with retries. None if nothing is there."""
    _require_back_end(url)

    def once() -> T | None:
        try:
            return request(*fsspec.core.url_to_fs(url.text))
        except FileNotFoundError:
            return None
        except (StorageError, Transient):
            raise
        except Exception as error:  # Each back end has errors of its own.
            if _is_transient(error):
                raise Transient(_reason(error, url)) from None
            raise StorageError(f"cannot read {url.name}: {_reason(error, url)}") from None

    return retry_request(f"read {url.name}", once)


def _fresh_info(url: Url, fs: Any, path: str) -> Any:
    if url.scheme == "hf":
        # It would otherwise list the whole folder again, or leave out the file's hash.
        return fs.info(path, refresh=True, expand_info=True)
    fs.invalidate_cache()
    return fs.info(path)


def _is_encoded(info: Mapping[str, Any]) -> bool:
    """Google's and Azure's clients unpack such an object, so its ranges are not those stored."""
    settings = info.get("content_settings") or {}
    return "gzip" in (info.get("contentEncoding"), settings.get("content_encoding"))


def _blob(name: str, info: Mapping[str, Any]) -> Blob:
    """With no version, it cannot be read by range."""
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), "")
    if _is_encoded(info) or info.get("type") != "file" or info.get("size") is None:
        version = ""
    return Blob(name, info.get("size") or 0, version)


class FileSystemListing:
    """Looks up files by their names, with the password and query of one input's URL."""

    def __init__(self, url: Url) -> None:
        self._url = url

    def stat(self, name: str) -> Blob | None:
        url = self._url.named(name)
        info = _call(url, lambda fs, path: _fresh_info(url, fs, path))
        # A back end may drop a last `?`, and find the file that is named without it.
        if not info or info["type"] == "directory" or name.endswith("?"):
            return None
        return _blob(name, info)

    def under(self, folder: str) -> list[Blob]:
        """The files at any depth in a folder, whose name ends in a slash."""

        def find(fs: Any, path: str) -> list[Blob]:
            fs.invalidate_cache()
            # fsspec's own search skips a folder that it cannot read, unless told otherwise.
            walks = type(fs).find is fsspec.AbstractFileSystem.find
            walks &= getattr(type(fs), "_find", AsyncFileSystem._find) is AsyncFileSystem._find
            found = fs.find(path, detail=True, **({"on_error": "raise"} if walks else {}))
            root, blobs = f"{path.strip('/')}/".lstrip("/"), []
            # adlfs gives a list if it takes the path for a file.
            for name, info in found.items() if isinstance(found, dict) else ():
                if (name := name.lstrip("/")).startswith(root):
                    blobs.append(_blob(folder + name.removeprefix(root), info))
                elif f"{name}/" != root:
                    raise StorageError(
                        f"cannot list {folder}: it holds {name}, which is outside it"
                    )
            return blobs

        return _call(self._url.named(folder), find) or []


def read(url: Url, blob: Blob, start: int, end: int) -> bytes:
    """fsspec has no conditional read, so the version is looked up again after each one."""

    def pinned(fs: Any, path: str) -> bytes:
        try:
            data: bytes = fs.cat_file(path, start=start, end=end)
        finally:  # A change may also be why the read has failed.
            if _blob(blob.location, _fresh_info(url, fs, path)) != blob:
                raise Damaged(blob.location, "changed while the job was running")
        if len(data) != end - start:
            raise Transient(f"asked for {end - start:,} bytes, and got {len(data):,}")
        return data

    if (data := _call(url, pinned)) is None:
        raise Damaged(blob.location, "has disappeared")
    return data


async def _copy_stored_from_azure(fs: Any, path: str, target: str) -> None:
    """adlfs would have each range of an encoded blob unpacked by itself, which fails."""
    container, name, version = fs.split_path(path)
    async with fs.service_client.get_blob_client(container, name) as blob:
        stream = await blob.download_blob(version_id=version, decompress=False)
        with open(target, "wb") as file:
            await stream.readinto(file)


def _unpack(path: str) -> None:
    with gzip.open(path) as packed:
        os.unlink(path)
        with open(path, "wb") as plain:
            shutil.copyfileobj(packed, plain, MB)


def _pack_again(path: str) -> None:
    """Put back the gzip that a client has removed, with no time in it, so that copies are equal."""
    with open(path, "rb") as plain:
        os.unlink(path)
        with gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) as packed:
            shutil.copyfileobj(plain, packed, MB)


def download(url: Url, target: str) -> None:
    def copy(fs: Any, path: str) -> bool:
        before = _fresh_info(url, fs, path)
        is_packed = _is_encoded(before) and "content_settings" in before
        if is_packed:
            sync(fs.loop, _copy_stored_from_azure, fs, path, target)
        else:
            fs.get_file(path, target)
        after = _fresh_info(url, fs, path)
        if any(before.get(key) != after.get(key) for key in ("size", "modify", *_VERSION_KEYS)):
            raise Damaged(url.name, "changed while it was being copied")
        if _is_encoded(after) and is_packed != (url.compression == "gzip"):
            (_unpack if is_packed else _pack_again)(target)
        return True

    if not _call(url, copy):
        raise Damaged(url.name, "has disappeared")
