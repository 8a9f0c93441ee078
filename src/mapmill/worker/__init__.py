"""Start, watch and end the processes that run user code."""
