"""Executors, and the placement and lifecycle of their worker actors."""
