"""Rollout workers and a learner as forked processes, for local work too short to wait for Ray."""
