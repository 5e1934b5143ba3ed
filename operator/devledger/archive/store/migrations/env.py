"""Alembic runs this file. `Database.migrate` has opened the transaction."""

from alembic import context

context.configure(context.config.attributes["connection"])
context.run_migrations()
