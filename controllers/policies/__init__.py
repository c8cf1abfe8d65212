"""Trained policies: their networks, inference and export."""
