"""The store for input URLs, which passes each call to the HTTP client or to fsspec.

A blob's location holds no password or query, so messages, pages and the journal may show it.
The whole URLs are in a table that is never written to a disk.
"""

from mapmill.spec.blob import Blob
from mapmill.spec.urls import Url
from mapmill.storage import web


class UrlStore:
    """Reads the files that input URLs name. It imports fsspec only for a URL that needs it."""

    def __init__(self, urls: dict[str, list[str]]) -> None:
        """`urls` has what to request for a location, if that differs. The last is the user's."""
        self._urls = urls

    def add(self, url: Url, redirected: Url | None = None) -> None:
        texts = list(dict.fromkeys([(redirected or url).text, url.text]))
        if texts != [url.location]:
            self._urls[url.location] = texts

    def _urls_of(self, location: str) -> list[Url]:
        return list(map(Url.parse, self._urls.get(location, [location])))

    def stat(self, location: str) -> Blob | None:
        if (url := self._urls_of(location)[-1]).is_http:
            return self.probe(url)
        from mapmill.storage import filesystems

        return filesystems.FileSystemListing(url).stat(url.name)

    def probe(self, url: Url) -> Blob | None:
        """Look up an HTTP URL, and add it. A blob with no version must be downloaded."""
        if not (found := web.probe(url)):
            return None
        self.add(url, found[1])
        return found[0]

    def read(self, blob: Blob, start: int, end: int) -> bytes:
        if (end := min(end, blob.size)) <= start:
            return b""
        if (urls := self._urls_of(blob.location))[-1].is_http:
            return web.read(urls, blob, start, end)
        from mapmill.storage import filesystems

        return filesystems.read(urls[-1], blob, start, end)

    def download(self, blob: Blob, path: str) -> None:
        if (url := self._urls_of(blob.location)[-1]).is_http:
            return web.download(url, path)
        from mapmill.storage import filesystems

        filesystems.download(url, path)
