"""An input's URL, divided into the part that may be shown and the parts that may be secret."""

import hashlib
import re
from dataclasses import dataclass, replace

from mapmill.spec.formats import archive_kind, file_kind

# The second form is a password that holds a `/`, `?` or `#`, which cannot be a port.
_USER = re.compile(r"[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@")
# Outside HTTP, a `?` is a wildcard unless `name=` follows it.
_QUERY = re.compile(r"\?(?=[\w.-]+=)")
# What S3, CloudFront, Google Cloud and Azure add to sign a URL. It does not choose the content.
_SIGNATURE = re.compile(
    r"(?:X-Amz-[\w-]+|X-Goog-[\w-]+|AWSAccessKeyId|GoogleAccessId|Signature|Expires|Policy"
    r"|Key-Pair-Id|sig|s[etpv]|sk(?:oid|tid|[tesv]))="
)


@dataclass(frozen=True, repr=False)
class Url:
    """A URL in parts. Only `text` and `secrets` give away its password or query."""

    scheme: str
    # With its `@`, and with the password if there is one.
    user: str
    # The host too.
    path: str
    # With its `?`.
    query: str

    @staticmethod
    def parse(text: str) -> "Url":
        scheme, _, rest = text.partition("://")
        user = found[0] if (found := _USER.match(rest)) else ""
        url = Url(scheme.lower(), user, rest.removeprefix(user), "")
        path = url.path.partition("#")[0] if url.is_http else url.path
        start = re.search(r"\?" if url.is_http else _QUERY, path)
        at = start.start() if start else len(path)
        return replace(url, path=path[:at], query=path[at:])

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def text(self) -> str:
        return f"{self.scheme}://{self.user}{self.path}{self.query}"

    @property
    def _shown_user(self) -> str:
        """Over HTTP the user is often a token. Elsewhere it may be an Azure container."""
        return "" if self.is_http else re.sub(r":.*@", "@", self.user)

    @property
    def name(self) -> str:
        """What mappers, messages and pages call the file. Its extension chooses the format."""
        return f"{self.scheme}://{self._shown_user}{self.path}"

    @property
    def compression(self) -> str | None:
        """What the name says that the file is compressed with."""
        return (archive_kind(self.name) or file_kind(self.name, "bytes"))[1]

    @property
    def location(self) -> str:
        """The name, and a digest of whatever else chooses the content."""
        asked = [each for each in self.query[1:].split("&") if each and not _SIGNATURE.match(each)]
        if self.user and self.is_http:
            asked.append(self.user.partition(":")[0])
        digest = hashlib.sha256(ascii(asked).encode()).hexdigest()[:12]
        return f"{self.name}#{digest}" if asked else self.name

    @property
    def masked(self) -> str:
        """The text, with stars where the user must put the secrets back."""
        user = self.user if self.user == self._shown_user else "***@"
        return replace(self, user=user, query=self.query and "?***").text

    @property
    def secrets(self) -> list[str]:
        return list(filter(None, (self.query[1:], self.user.partition(":")[2][:-1])))

    def named(self, name: str) -> "Url":
        """Another file's URL, with this one's password and query."""
        return replace(self, path=name.removeprefix(f"{self.scheme}://{self._shown_user}"))
