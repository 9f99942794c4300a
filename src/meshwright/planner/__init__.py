"""Choosing how every operator and tensor is split. It reads a graph, and touches no tensor."""
