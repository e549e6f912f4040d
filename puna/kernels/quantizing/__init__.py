"""Quantizers and dequantizers for NumPy and CuPy arrays."""
