"""Loaders that give every rank its part of one global stream of batches."""
