"""The manipulation tasks: an arm and its gripper push, pick and stack objects on a table."""
