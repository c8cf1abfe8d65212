"""Measurements that run in a subprocess, in any of the virtual environments."""
