"""Scaling each window of a tensor by its own statistics."""
