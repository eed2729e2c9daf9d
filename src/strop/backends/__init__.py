"""Backends run graphs. `protocol` says what one supplies; others are found through entry points."""
