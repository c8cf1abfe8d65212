"""The low-level controllers of the manipulation tasks."""
