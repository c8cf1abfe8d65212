"""The scene API: a robot and rigid objects in contact, batched, in either physics engine."""
