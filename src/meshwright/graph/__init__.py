"""Capturing forward, loss and backward as one graph, and knowing when that graph still holds."""
