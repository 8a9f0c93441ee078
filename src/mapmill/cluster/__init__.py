"""The coordinator's side of the worker protocol: task broker, leases, HTTP and fair sharing."""
