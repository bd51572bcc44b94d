"""Fitting Box-Cox and Yeo-Johnson curves, for all columns at once.

`sides` lays each column out in logarithms, `likelihood` reads one pass, `limits` says how far
lambda may go, `search` finds it, and `curves` turns the result into a map.
"""
