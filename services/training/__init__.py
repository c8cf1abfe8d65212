"""The training driver, its settings resolution and its logs."""
