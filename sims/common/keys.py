"""Keys with a fixed meaning in an observation or an `info`."""

ACTION_MASK_KEY = "action_mask"
STATE_KEY = "state"
"""The key of the true state, in the observation of a task that is sensed by cameras."""
