"""A user's algorithm, as `--algo module:Class`: its base classes, and the learners that run it."""
