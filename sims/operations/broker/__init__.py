"""The `broker` task: trading between cash and one stock."""
