"""The database's tables. A change here needs a migration; a test compares the two.

Locations are relative to the storage, so that it can be moved. JSON is kept as ASCII text, since
PostgreSQL's own JSON types refuse some of what users' data holds.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

from mapmill.spec.api import UNFINISHED

metadata = MetaData()
# SQLite auto-increments only a column whose type is INTEGER.
Serial = BigInteger().with_variant(Integer, "sqlite")


def _job() -> Column[str]:
    return Column("job", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


server = Table(
    "server",
    metadata,
    # Goes up each time that a server takes over. Every write checks it.
    Column("epoch", BigInteger, nullable=False),
    Column("secret", Text, primary_key=True),
)

users = Table(
    "users",
    metadata,
    Column("id", Text, primary_key=True),
    Column("issuer", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("name", Text, nullable=False),
    UniqueConstraint("issuer", "subject", name="users_identity"),
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("login", LargeBinary, nullable=False),
    Column("ends_s", Double, nullable=False),
)

files = Table(
    "files",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("id", Text, nullable=False),
    Column("owner", Text, ForeignKey("users.id"), nullable=False),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    # A hash of the kind, name, size and the uploader's digest.
    Column("identity", Text, nullable=False),
    Column("ready", Boolean, nullable=False),
    # The ID of the multipart upload, once that has begun.
    Column("upload", Text),
    Column("created_s", Double, nullable=False),
    UniqueConstraint("id", name="files_id"),
    UniqueConstraint("owner", "identity", name="files_once"),
    CheckConstraint("kind in ('raw', 'code')", name="files_kind"),
    Index("files_by_owner", "owner", "seq"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("id", Text, nullable=False),
    Column("owner", Text, ForeignKey("users.id"), nullable=False),
    Column("name", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("activity", Text, nullable=False),
    Column("single", Boolean, nullable=False),
    Column("idempotency_key", Text),
    Column("request_digest", Text, nullable=False),
    Column("created_s", Double, nullable=False),
    Column("started_s", Double),
    Column("ended_s", Double),
    Column("result_bytes", BigInteger, nullable=False),
    Column("steps", Text, nullable=False),
    Column("stages", Text, nullable=False),
    Column("summary", Text),
    Column("error", Text),
    # The version, format and compression of its results.
    Column("written_as", Text),
    UniqueConstraint("id", name="jobs_id"),
    UniqueConstraint("owner", "idempotency_key", name="jobs_once"),
    CheckConstraint(
        "(state in ('initializing', 'queued', 'running')) = (ended_s is null)",
        name="jobs_state",
    ),
    Index("jobs_by_owner", "owner", "seq"),
    Index("jobs_by_state", "state", "owner"),
)
is_unfinished = jobs.c.state.in_(UNFINISHED)

# Each job's `Submission`, as JSON.
submissions = Table("orders", metadata, _job(), Column("content", Text, nullable=False))

# The files and jobs that an unfinished job reads, which cannot be deleted meanwhile.
dependencies = Table(
    "needs", metadata, _job(), Column("id", Text, primary_key=True), Index("needs_by_id", "id")
)

journals = Table(
    "journals",
    metadata,
    _job(),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

attempts = Table(
    "attempts",
    metadata,
    _job(),
    Column("seq", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("stage", Integer, nullable=False),
    Column("task", Text, nullable=False),
    Column("worker", Text, nullable=False),
    Column("backup", Boolean, nullable=False),
    Column("started_s", Double, nullable=False),
    Column("ended_s", Double),
    Column("state", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("log", LargeBinary),
)

results = Table(
    "results",
    metadata,
    _job(),
    Column("seq", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("location", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("pairs", BigInteger, nullable=False),
    Column("rejected", Boolean, nullable=False),
)

# Prefixes in the file store that `uploads.sweep` is to delete, except for the results of `job`.
garbage = Table(
    "litter",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("prefix", Text, nullable=False),
    Column("job", Text),
)
