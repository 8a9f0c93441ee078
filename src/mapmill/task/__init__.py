"""The task body: runs one attempt of a task, on any executor. Start reading at `attempt`."""
