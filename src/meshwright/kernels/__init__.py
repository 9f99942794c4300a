"""Kernels chosen by measurement."""
