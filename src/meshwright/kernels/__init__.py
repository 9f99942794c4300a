"""What makes one rank fast: kernels chosen by measurement, and the allocator's settings."""
