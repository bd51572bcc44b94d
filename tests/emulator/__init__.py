"""CuPy on a CPU: the unmodified wheel and the real kernels, with no GPU. See README.md."""
