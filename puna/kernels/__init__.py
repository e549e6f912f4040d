"""Arithmetic: the backend protocol and its two implementations."""
