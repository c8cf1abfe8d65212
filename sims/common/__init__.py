"""Arrays, errors, settings, seeds and file storage, shared by every layer."""
