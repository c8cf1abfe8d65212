"""Parsing and storage of user-supplied passenger lists."""
