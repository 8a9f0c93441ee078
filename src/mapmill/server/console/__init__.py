"""The web console: pages over the same services, and so the same rules, as the API."""
