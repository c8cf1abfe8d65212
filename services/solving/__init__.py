"""The `solve` command: state values and actions."""
