"""The indexer: its public function, and the checked scorer that engines hold."""
