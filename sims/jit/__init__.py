"""Numba decorators, cache invalidation and helpers for compiled kernels."""
