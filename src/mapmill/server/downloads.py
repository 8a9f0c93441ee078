"""The headers of a download."""

from urllib.parse import quote


def disposition(name: str) -> str:
    return f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2][-200:], safe='')}"


def download_headers(name: str) -> dict[str, str]:
    """A browser saves it, and never shows it."""
    return {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": disposition(name),
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }
