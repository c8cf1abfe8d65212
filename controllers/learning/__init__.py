"""Rollout collection and learning algorithms. Only the learners import JAX."""
