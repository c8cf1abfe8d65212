"""Collision geometry: convex pieces, their decomposition and distance queries."""
