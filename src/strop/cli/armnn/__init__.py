"""Arm NN's tools, with their original names, flags and text formats."""
