"""A log that is read back: its numbers, its summary and its page."""
