"""Agents, low-level controllers, planners, policies and learning algorithms."""
