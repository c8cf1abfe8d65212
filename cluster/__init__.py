"""Parallel execution, on Ray or on forked processes. No other package imports Ray."""

import logging

LOG_ONLY_PREFIX = "[progress]"
"""Actor output with this prefix goes to the actor's log in the dashboard, not to the terminal."""
DASHBOARD_MESSAGE = "Ray dashboard: %s (its token: ray get-auth-token)"

# In a notebook, importing Ray would recommend installing ipywidgets, which simyard does not use.
logging.getLogger("ray.widgets").setLevel(logging.WARNING)
