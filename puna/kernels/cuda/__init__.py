"""The CUDA backend: `.cu` kernels compiled by NVRTC and replayed as graphs."""
