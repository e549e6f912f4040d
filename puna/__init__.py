"""Fast GGUF inference on CUDA and on the CPU."""
