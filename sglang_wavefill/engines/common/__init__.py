"""What the engines' adapters share."""
