"""Rollout collection, batching and the training loop. Nothing here imports JAX."""
