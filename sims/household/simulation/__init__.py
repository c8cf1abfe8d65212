"""The PyBullet simulation of the household robot."""
