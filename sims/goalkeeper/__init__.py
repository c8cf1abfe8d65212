"""A motor-driven goalkeeper that blocks shots, which it observes through a camera."""
