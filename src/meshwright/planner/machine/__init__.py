"""The cluster: its description, its measurement, and what work costs on it."""
