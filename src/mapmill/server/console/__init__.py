"""The web console. Its pages call the same services as the API, so the same rules apply."""
