"""Exact quantiles without a full sort, of rows in memory, in a stream or on a cluster."""
