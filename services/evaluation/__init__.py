"""Evaluating, comparing and playing agents."""
