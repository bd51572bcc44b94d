"""Statistics, each written once over a `Source`."""
