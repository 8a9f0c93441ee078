"""Installs the packages that a job names, once on each machine of a cluster."""

import fcntl
import hashlib
import importlib
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distributions, version
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from mapmill.spec.errors import TaskError, UsageError
from mapmill.spec.failure import Failure
from mapmill.storage.local import cache_folder, os_errors

_SCRIPT_BLOCK = re.compile(r"^# /// script\n((?:#(?: .*)?\n)*?)# ///$", re.M)
# A worker has loaded these before it reads the job, so no other version can take their place.
_LOADED = ("msgspec", "numpy", "pyarrow", "xxhash")


def _table(text: str, where: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{where} is not valid TOML: {error}") from None


def _named_in(path: Path) -> object:
    if path.is_file():
        block = _SCRIPT_BLOCK.search(path.read_text("utf-8-sig", "replace"))
        text = re.sub(r"(?m)^# ?", "", block[1]) if block else ""
        return _table(text, f"the script block of {path.name}").get("dependencies", [])
    if (project := path / "pyproject.toml").is_file():
        table = _table(project.read_text("utf-8"), "pyproject.toml").get("project")
        return table.get("dependencies", []) if isinstance(table, dict) else []
    return [text for each in distributions(path=[str(path)]) for text in each.requires or ()]


def requirements_of(path: Path) -> list[Requirement]:
    """From a file's PEP 723 block, or a folder's package metadata."""
    texts = _named_in(path)
    if not isinstance(texts, list):
        raise UsageError("the job's dependencies must be a list")
    try:
        named = [Requirement(str(text)) for text in texts]
    except InvalidRequirement as error:
        raise UsageError(f"a dependency of the job is not understood: {error}") from None
    wanted = (each for each in named if not each.marker or each.marker.evaluate({"extra": ""}))
    return [each for each in wanted if each.name.lower() != "mapmill"]


def _is_installed(wanted: Requirement) -> bool:
    with suppress(PackageNotFoundError):
        plain = not wanted.extras and not wanted.url
        return plain and wanted.specifier.contains(version(wanted.name), prereleases=True)
    return False


def _install(wanted: list[str], pins: list[str], folder: Path) -> None:
    from uv import find_uv_bin

    draft, constraints = folder.with_suffix(".draft"), folder.with_suffix(".pins")
    shutil.rmtree(draft, ignore_errors=True)
    constraints.write_text("\n".join(pins))
    command = [find_uv_bin(), "pip", "install", "--quiet", "--color=never"]
    command += [f"--python={sys.executable}"]
    command += [f"--target={draft}", f"--constraint={constraints}", "--", *wanted]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", cwd=folder.parent
    )
    if done.returncode:
        why = " ".join(done.stderr.split())
        transient = re.search("Failed to (fetch|download)", why)
        raise TaskError(Failure(f"cannot install {', '.join(wanted)}: {why}", final=not transient))
    os.rename(draft, folder)


def provide(requirements: list[Requirement]) -> None:
    if all(map(_is_installed, requirements)):
        return
    # Installed packages are left out, unless their version limits constrain the others.
    wanted = sorted(
        {str(each) for each in requirements if not _is_installed(each) or each.specifier}
    )
    pins = [f"{name}=={version(name)}" for name in _LOADED]
    name = hashlib.sha256(ascii((wanted, pins, sys.version)).encode()).hexdigest()[:24]
    folder = cache_folder("packages") / name
    with os_errors("write in", str(folder.parent)):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _install(wanted, pins, folder)
    sys.path.insert(0, str(folder))
    site.addsitedir(str(folder))
    importlib.invalidate_caches()
