"""Assignment of hall calls to cars, shared by the dispatchers and the summary observation."""
