"""A model whose weights lie partly on the GPU and partly with the CPU."""
