"""The task body: run one attempt, on any executor."""
