"""The archive's database: SQLite or PostgreSQL, through the same statements."""
