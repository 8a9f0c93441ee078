"""Tokens: getting them from an OpenID provider, and keeping them."""
