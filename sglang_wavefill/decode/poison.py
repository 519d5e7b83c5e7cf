"""What seeded inputs and scratch hold wherever a kernel must not read."""

# As FP8 and as half of a bf16 this byte is NaN, and as an exponent it is infinite.
POISON = 0xFF
