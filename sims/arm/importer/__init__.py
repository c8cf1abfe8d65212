"""Derives a `Robot` from a URDF, xacro or MJCF file."""
