"""Markov decision process models, finite and continuous, for solvers and planners."""
