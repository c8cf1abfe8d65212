"""Ray metrics, and Prometheus and Grafana configuration."""
