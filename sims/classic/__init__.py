"""Classic textbook tasks with known optimal solutions."""
