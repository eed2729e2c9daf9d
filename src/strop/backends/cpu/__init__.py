"""The CPU backend: machine code generated for the model's own shapes and the processor's own instructions."""
