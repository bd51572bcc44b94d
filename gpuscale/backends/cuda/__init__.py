"""The CuPy backend. Its modules import CuPy; dispatch loads them only when a GPU is used."""
