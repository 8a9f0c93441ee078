"""From a mapper's pairs to a reducer's groups, within a memory limit."""
