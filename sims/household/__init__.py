"""The `switches` task: a mobile manipulator turns off switches under partial observability."""
