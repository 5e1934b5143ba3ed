"""Alembic runs this file to apply the migrations, within the transaction that `Database.migrate` has opened."""

from alembic import context

context.configure(context.config.attributes["connection"])
context.run_migrations()
