"""The CPU backend: vector code generated with llvmlite."""
