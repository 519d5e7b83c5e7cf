"""The race that prices the sharing of prefixes."""
