"""Real models, and the race of Strop against other engines on them. Run a module with `python -m benchmarks.NAME`."""
