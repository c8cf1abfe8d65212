"""Running commands through Ray's Jobs API."""
