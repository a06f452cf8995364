"""Runs kernels on GPUs, through CUDA's driver or OpenCL."""
