"""What the engines share: the interfaces that each implements, its log and its status."""
