"""What a run may replace."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mapmill.runner.inputs import Identity, identity
from mapmill.spec.errors import UsageError
from mapmill.spec.manifest import MANIFEST_NAME, decode_manifest, own_names

# Finder leaves this in any folder that it has shown.
_LITTER = ".DS_Store"


def _contents(folder: str) -> Iterator[str]:
    """Files and links, as paths relative to the folder."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in (*files, *links):
            yield os.path.relpath(os.path.join(parent, name), folder)


def check_target(given: str, target: str, overwrite: bool, inputs: Mapping[Identity, str]) -> None:
    if not os.path.lexists(target):
        return
    is_folder = os.path.isdir(target)
    if not is_folder and not os.path.isfile(target):
        raise UsageError(f"output {given} is neither a file nor a folder")
    if is_folder and (os.path.ismount(target) or os.path.samefile(target, ".")):
        raise UsageError(f"output {given} cannot be replaced: name a new folder inside it")
    if not overwrite:
        raise refuse_existing(given)
    paths = [target, *(_own_files(given, target) if is_folder else ())]
    for path in paths:
        if name := inputs.get(identity(os.lstat(path))):
            raise refuse_overlap(given, name)


def _own_files(given: str, target: str) -> list[str]:
    if not set(os.listdir(target)) - {_LITTER}:
        return []
    stamp = Path(target, MANIFEST_NAME)
    manifest = decode_manifest(stamp.read_bytes()) if stamp.is_file() else None
    names = [name for name in _contents(target) if os.path.basename(name) != _LITTER]
    refuse_foreign(given, names, own_names(manifest) if manifest else None)
    return [os.path.join(target, name) for name in names]


def refuse_existing(output: str) -> UsageError:
    return UsageError(f"output {output} exists: pass --overwrite to replace it")


def refuse_overlap(output: str, name: str) -> UsageError:
    return UsageError(f"output {output} overlaps the input {name}, which would be lost")


def refuse_foreign(output: str, names: Iterable[str], own: set[str] | None) -> None:
    if own is None:
        raise UsageError(
            f"output {output} is a folder that Mapmill did not write: not replacing it"
        )
    for name in names:
        if name not in own:
            raise UsageError(f"output {output} holds {name}, which Mapmill did not write: move it")
