"""Task registry, and resolution of a TASK argument to a task instance."""
