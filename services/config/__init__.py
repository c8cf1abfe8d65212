"""Loading and editing settings."""
