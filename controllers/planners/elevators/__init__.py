"""The classical elevator dispatchers."""
