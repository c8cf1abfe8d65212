"""The full, summary and privileged observations of the elevator task."""
