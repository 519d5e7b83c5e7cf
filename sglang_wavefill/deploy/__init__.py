"""A server as its operator sees it: its files, its command line and its HTTP interface."""
