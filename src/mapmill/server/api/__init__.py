"""The server's public HTTP API: the FastAPI app, its middleware and its routes."""
