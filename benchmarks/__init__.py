"""Time Mapmill beside its peers on generated data. Run `python -m benchmarks --help`."""
