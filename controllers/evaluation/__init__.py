"""Running agents for complete episodes, and recording the results."""
