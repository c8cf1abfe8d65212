"""Resolving agents and binding them to tasks."""
