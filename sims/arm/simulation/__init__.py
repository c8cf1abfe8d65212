"""Rigid-body dynamics, joint motors and the PyBullet backend of the arm."""
