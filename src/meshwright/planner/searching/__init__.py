"""Which plans there are, and finding the best of them."""
