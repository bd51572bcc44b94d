"""One file per scaler: its parameters, and how statistics become a map."""
