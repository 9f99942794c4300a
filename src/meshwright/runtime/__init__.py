"""Turning a plan into each rank's program, and running steps."""
