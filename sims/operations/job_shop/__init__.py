"""The `job-shop` task: scheduling jobs on machines."""
