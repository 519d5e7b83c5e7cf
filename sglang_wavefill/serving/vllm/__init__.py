"""What is particular to a vLLM server, seen from outside and without importing vLLM."""
