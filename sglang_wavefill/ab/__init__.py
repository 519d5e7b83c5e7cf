"""`wavefill ab`: compares whole servers, with and without wavefill. Start at `command`."""
