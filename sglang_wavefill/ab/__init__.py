"""An A/B of whole servers: its arms, hosts, load, statistics and report."""
