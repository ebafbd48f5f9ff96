"""The ledger in PostgreSQL: one row for each write, job, approval and plan, which alone decides its outcome."""
