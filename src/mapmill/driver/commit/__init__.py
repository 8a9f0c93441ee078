"""Output committers: publish a finished run's parts to a disk, to S3 or to standard output."""
