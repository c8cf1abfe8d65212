"""Elevator group control, as a discrete-event simulation of individual passengers."""
