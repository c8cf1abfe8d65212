"""Adapters that step any Gymnasium environment as a batch."""
