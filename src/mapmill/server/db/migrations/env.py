"""Alembic's entry point, run on the connection that `Database.take_over` gives it."""

from alembic import context

from mapmill.server.db.schema import metadata

context.configure(
    context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True
)
with context.begin_transaction():
    context.run_migrations()
