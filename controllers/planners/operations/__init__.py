"""Classical baseline policies for the operations research tasks."""
