"""The database schema and connection, and one module for each table."""
