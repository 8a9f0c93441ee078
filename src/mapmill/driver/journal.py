"""A run's journal: the write-ahead log from which `--resume` continues."""

import json
import os
from typing import Protocol, TypeVar

from mapmill.driver.fingerprint import changed_modules, is_code
from mapmill.spec import wire
from mapmill.spec.errors import UsageError
from mapmill.spec.journal import JOURNAL_VERSION, Accepted, Dropped, Entry, Kept, RunStarted
from mapmill.spec.units import plural
from mapmill.storage.snapshot import Snapshot

E = TypeVar("E", bound=Entry)
_NAMED_CHANGES = 5
_AFRESH = "leave out --resume to start afresh"
# Ends a last line that was found unfinished, so that it can be told from damage later.
_TORN = b" torn"


def _parse(data: bytes) -> list[Entry]:
    entries: list[Entry] = []
    # A line that a crash left incomplete is skipped: it was never acted on.
    for line in data.splitlines():
        try:
            version = JOURNAL_VERSION if entries else json.loads(line)["format_version"]
            if version == JOURNAL_VERSION:
                entries.append(wire.decode(line, Entry))
                continue
        except (ValueError, KeyError, TypeError):
            if entries and not line.endswith(_TORN):
                raise UsageError(f"cannot resume: the journal is damaged; {_AFRESH}") from None
            continue
        raise UsageError(f"cannot resume: the journal has format version {version}; {_AFRESH}")
    return entries


def _refuse_changes(old: dict[str, str], new: dict[str, str]) -> None:
    changes = [
        f"{name} {'is new' if name not in old else 'is gone' if name not in new else 'has changed'}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    if more := changes[_NAMED_CHANGES:]:
        changes[_NAMED_CHANGES:] = [f"and {plural(len(more), 'more change')}"]
    if changes:
        raise UsageError(f"cannot resume: {', '.join(changes)}; {_AFRESH}")


class JournalStore(Protocol):
    """Where a journal's bytes are stored: a file, objects on S3, or the server's database."""

    def read_journal(self) -> bytes: ...

    def append_journal(self, data: bytes, sync: bool) -> None: ...


class Journal:
    """A run's entries, one JSON object a line. Each is written before it is acted on."""

    def __init__(self, store: JournalStore) -> None:
        self._store = store
        self._pending: list[bytes] = []
        # All entries from before a resume, and later ones except those about tasks.
        self.entries: list[Entry] = []

    def resume(self, fingerprint: dict[str, str], code: Snapshot | None = None) -> bool:
        """Load an earlier journal, or return False. With no `code`, the code may differ."""
        data = self._store.read_journal()
        if data and not data.endswith(b"\n"):
            data = data.rpartition(b"\n")[0]
            self._pending.append(_TORN + b"\n")
        self.entries = _parse(data)
        if started := self.last(RunStarted):
            old, new = (
                {
                    name: value
                    for name, value in digests.items()
                    if not (code is None and is_code(name))
                }
                for digests in (started.fingerprint, fingerprint)
            )
            since = self.entries[self.entries.index(started) :]
            loaded = {
                pair for e in since if isinstance(e, Accepted) for pair in e.result.modules.items()
            }
            changed = (
                [f"the code in {path}" for path in changed_modules(loaded, code)] if code else []
            )
            _refuse_changes(old, new)
            _refuse_changes(dict.fromkeys(changed, "then"), dict.fromkeys(changed, "now"))
        return started is not None

    def begin(self, fingerprint: dict[str, str]) -> None:
        self._pending, self.entries = [], []
        self.add(RunStarted(JOURNAL_VERSION, os.urandom(8).hex(), fingerprint))

    def keep(self, fingerprint: dict[str, str], kept: Kept) -> None:
        """Continue under a new run id, so that workers which hold the old code restart."""
        self.commit(RunStarted(JOURNAL_VERSION, os.urandom(8).hex(), fingerprint, kept))

    def all(self, kind: type[E]) -> list[E]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.all(kind)), None)

    def add(self, entry: Entry) -> None:
        self._pending.append(wire.encode(entry) + b"\n")
        if not isinstance(entry, Accepted | Dropped):
            self.entries.append(entry)

    def flush(self, sync: bool = False) -> None:
        if self._pending or sync:
            data, self._pending = b"".join(self._pending), []
            self._store.append_journal(data, sync)

    def commit(self, entry: Entry) -> None:
        self.add(entry)
        self.flush(sync=True)
