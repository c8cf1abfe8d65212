"""Optimistic planners: online searches that expand the most promising nodes first."""
