"""Policy export and serving, cluster jobs and monitoring."""
