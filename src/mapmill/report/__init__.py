"""A job's page, and the findings on it: for the console, a coordinator and `--report`."""
