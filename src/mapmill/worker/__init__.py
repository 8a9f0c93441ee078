"""`mr worker`, and the parent side of the processes that run user code."""
