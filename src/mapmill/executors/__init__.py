"""Executors start and stop attempts: locally, on Ray or remotely. The scheduler decides which."""
