"""The CPU backend: machine code written for the model's own shapes and the CPU's own instructions."""
