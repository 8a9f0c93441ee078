"""Users' jobs on a server: submission, queries, saved state and dispatch."""
