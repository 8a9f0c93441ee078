"""Runs workers as Kubernetes Jobs. Each pod serves only one Mapmill job."""
