"""A profile's records, and its forms: a table, a Perfetto trace and an HTML page."""
