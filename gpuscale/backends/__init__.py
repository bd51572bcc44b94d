"""Backends summarise or map one block. They know no scaler."""
