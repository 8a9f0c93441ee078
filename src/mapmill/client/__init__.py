"""The Python API, and the client-side logic that the command line shares with it."""
