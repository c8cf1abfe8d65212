"""Video frames and charts of elevator episodes."""
