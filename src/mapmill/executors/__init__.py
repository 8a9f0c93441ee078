"""Places where attempts run. They start and stop; policy is the scheduler's."""
