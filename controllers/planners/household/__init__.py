"""Planners for the household robot."""
