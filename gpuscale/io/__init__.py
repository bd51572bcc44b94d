"""Fitted scalers to and from files, and from scikit-learn."""
