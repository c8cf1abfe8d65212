"""Simulation and reinforcement learning for robots and control. The API is `simyard.services`."""

# This directory installs as `simyard`. Under that name it would shadow the installed package in a
# checkout's root, and in a job that uploads it.
__version__ = "0.2.0"
