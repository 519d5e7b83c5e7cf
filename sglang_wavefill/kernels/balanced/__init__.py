"""The balanced schedule and its merge. They know nothing of any cache's layout."""
