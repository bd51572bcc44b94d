"""The NumPy backend: cache-sized tiles, spread over a pool of threads."""
