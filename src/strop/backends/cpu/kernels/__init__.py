"""Kernel generators, one family per file, each written once for all targets."""
