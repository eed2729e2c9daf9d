"""Limits far above any real model. One that passes them is refused before anything is allocated."""

MAX_RANK = 16
MAX_NESTING = 32
MAX_LAYERS = 1_000_000
MAX_PARTS = 2**14
MAX_WINDOW = 2**24
MAX_TABLE_BYTES = 2**28
MAX_TENSOR_ELEMENTS = 2**31 - 1  # Kernels count rows and positions in 32 bits.
MAX_TENSOR_BYTES = 2**33
MAX_TOTAL_BYTES = 2**35
