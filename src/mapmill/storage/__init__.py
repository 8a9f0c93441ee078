"""Byte ranges in, whole objects out."""
