"""What a key is, and how keys compare, sort and hash."""
