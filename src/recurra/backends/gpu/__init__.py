"""Kernels for NVIDIA GPUs, generated in Triton, and the cuBLAS products between them."""
