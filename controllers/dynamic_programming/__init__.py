"""Dynamic programming on finite models."""
