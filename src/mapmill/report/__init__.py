"""A job's HTML report and performance findings, for the console, a coordinator and `--report`."""
