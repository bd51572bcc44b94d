"""Scaling each group of rows on its own."""
