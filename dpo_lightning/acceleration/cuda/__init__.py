"""Layers for NVIDIA GPUs. On a CPU they run plain kernels, so tests check them anywhere."""
