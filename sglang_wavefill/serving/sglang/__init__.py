"""What is particular to an SGLang server, seen from outside and without importing SGLang."""
