"""Where users' files and jobs lie in storage."""


def file_location(owner: str, kind: str, id: str) -> str:
    """No name that a user chose is ever part of a location."""
    return f"users/{owner}/{kind}/{id}"


def job_folder(owner: str, id: str) -> str:
    return f"users/{owner}/jobs/{id}"
