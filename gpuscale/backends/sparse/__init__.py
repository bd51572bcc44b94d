"""Statistics and maps of sparse matrices, on top of the dense backends."""
