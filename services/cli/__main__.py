"""`python -m simyard.services.cli`, for environments without the `simyard` script."""

from simyard.services.cli import main

main()
