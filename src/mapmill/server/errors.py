"""The server's exceptions, and a constructor for each kind of HTTP error."""

from collections.abc import Mapping


class ApiError(Exception):
    """An error that is sent to the client, with an HTTP status and a machine-readable code."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


def not_found(what: str) -> ApiError:
    """Also used for another user's file or job, so as not to reveal that it exists."""
    return ApiError(404, "not_found", f"there is no such {what}")


def conflict(message: str) -> ApiError:
    return ApiError(409, "conflict", message)


def invalid(message: str) -> ApiError:
    return ApiError(422, "invalid", message)


def over_limit(message: str) -> ApiError:
    return ApiError(403, "over_limit", message)


def unauthorized(message: str) -> ApiError:
    return ApiError(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})


def unavailable(message: str) -> ApiError:
    return ApiError(503, "unavailable", message, {"Retry-After": "1"})


class LeadershipLost(Exception):
    """Another server has taken over the database."""
