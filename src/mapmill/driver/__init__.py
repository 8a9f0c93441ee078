"""The driver: lists inputs, runs the scheduler's tasks on an executor, and publishes output."""
