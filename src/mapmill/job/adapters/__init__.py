"""Hadoop Streaming commands and mrjob classes as Mapmill jobs."""
