"""Workers as Kubernetes Jobs. A pod serves one job only."""
