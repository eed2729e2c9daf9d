"""What a deployer does with a model besides calling it: prepare inputs, quantize, verify, profile, export, batch."""
