"""The emulated card."""

NAME = "emulator"
DEVICES = 2
"""All alike. Only the first is visible, unless a test asks for more."""
COMPUTE_CAPABILITY = (9, 0)
MULTIPROCESSORS = 4
WARP_SIZE = 32
MEMORY_BYTES = 8 << 30
L2_BYTES = 1 << 20
REGISTERS_PER_MULTIPROCESSOR = 65536

THREADS_PER_BLOCK = 1024
THREADS_PER_MULTIPROCESSOR = 1024
BLOCKS_PER_MULTIPROCESSOR = 16
BLOCK_SHAPE = (1024, 1024, 64)
GRID_SHAPE = (2**31 - 1, 65535, 65535)

SHARED_BYTES = 48 << 10
SHARED_BYTES_OPT_IN = 64 << 10
"""Turing's, the least of the cards that CUDA 13 supports."""
