"""V4 and DSA: the public function, and the checked decoder that engines hold."""
