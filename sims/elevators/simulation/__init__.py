"""The discrete-event simulation: state, traffic, motion profiles, rules and cost."""
