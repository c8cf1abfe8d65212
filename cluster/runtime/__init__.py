"""Starting or connecting to Ray, and uploading code and files to its nodes."""
