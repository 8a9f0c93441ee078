"""`mr check`: run a job on a sample in several ways, and compare."""
