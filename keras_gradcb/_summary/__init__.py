"""A log that is read back: its numbers, its story and its page."""
