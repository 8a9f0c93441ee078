"""The job as users write it, and how it is loaded."""
