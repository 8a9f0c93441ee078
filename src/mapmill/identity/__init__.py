"""Authentication for the client and the server: OAuth flows and token files."""
