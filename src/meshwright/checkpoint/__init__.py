"""Saving and resuming a run, and reading and writing weights in the Hugging Face layout."""
