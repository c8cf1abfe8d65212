"""A serial manipulator, and its reaching and tracking tasks."""
