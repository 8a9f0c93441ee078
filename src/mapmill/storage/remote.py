"""URLs from a coordinator, for a worker that holds no storage credentials."""

from collections.abc import Sequence

from mapmill.spec import wire
from mapmill.spec.errors import StorageError
from mapmill.spec.job import Access
from mapmill.spec.pull import CompleteRequest, ReadRequest, UrlRequest, WriteRequest
from mapmill.storage.http import persist, send


class RemoteSigner:
    def __init__(self, access: Access, ticket: str) -> None:
        self._access, self._headers = access, {"Authorization": f"Bearer {ticket}"}

    def _ask(self, ask: UrlRequest) -> list[str]:
        base, body = self._access.url, wire.encode(ask)
        response = persist(
            "reach the coordinator",
            lambda: send("POST", f"{base}/v1/urls", body, self._headers, self._access.ca_file),
        )
        if response.status != 200:
            raise StorageError(response.data.decode(errors="replace"))
        return [
            base + url if url.startswith("/") else url
            for url in wire.decode(response.data, list[str])
        ]

    def read_urls(self, locations: Sequence[str]) -> list[str]:
        return self._ask(ReadRequest(list(locations)))

    def write_url(self, location: str, part: int, offset: int, size: int, only: bool) -> str:
        return self._ask(WriteRequest(location, part, offset, size))[0]

    def complete(self, location: str, tags: Sequence[str], durable: bool) -> None:
        self._ask(CompleteRequest(location, list(tags), durable))
