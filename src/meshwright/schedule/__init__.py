"""The order in which the ranks of a pipeline work, as plain data."""
