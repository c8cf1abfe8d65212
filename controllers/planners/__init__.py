"""Classical agents, which give commands to a controller."""
