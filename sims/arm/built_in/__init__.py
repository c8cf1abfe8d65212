"""The built-in arms, derived in advance from their URDF files."""
