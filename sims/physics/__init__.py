"""Physics engine backends."""
