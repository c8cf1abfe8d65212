"""Controllers that execute a planner's commands."""
