"""Recording, exporting and loading demonstrations."""
