"""Generated code that appends a user's pairs to columns, and the inliner that embeds it."""
