"""The `channels` task: dynamic channel allocation in a cellular network."""
