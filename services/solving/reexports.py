"""Separate from `simyard.services.reexports`, since it loads Numba and SciPy."""

from simyard.sims.mdp.tabulation import finite_model as finite_model
