"""Rendering of the household robot: the 3D view, the belief map and episode videos."""
