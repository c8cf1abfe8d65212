"""Belief-space planning for POMDPs."""
