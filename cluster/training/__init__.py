"""Distributed training: learner actors, rollout sampling and fault tolerance."""
