"""The programs that Mapmill is timed against: `python -m benchmarks.peers.NAME JOB INPUT OUT`.

Start-up is part of what is timed, so each imports only its own engine and the job's module.
"""
