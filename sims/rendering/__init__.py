"""Cameras, scenes and charts that the tasks' renderers share."""
