"""Components shared by several learning algorithms."""
