"""The `arm-reach` task."""
