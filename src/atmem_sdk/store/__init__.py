"""Tasks as append-only logs with snapshots, on SQLite and Postgres."""
