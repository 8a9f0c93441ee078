"""Seeded, vectorised data generators: `python -m benchmarks.generators NAME SEED SCALE DIR`."""
