"""Kernel generators, one file per family. They see only concrete shapes."""
