"""Turning plain data into text for people."""
