"""The benchmark: `python -m bench` measures, and `python -m bench.page` publishes."""
