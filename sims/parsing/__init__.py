"""Parsers for user-supplied text maps and CSV tables, with their numbers and dates."""
