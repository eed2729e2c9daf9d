"""Convolution, pooling and products with constant weights, computed a band of rows at a time.

Each layer is a `Stage`. A chain of stages is one kernel: every stage writes the rows that the next one
needs into a small padded buffer, in the form that it multiplies fastest, so they never leave the cache.
"""
