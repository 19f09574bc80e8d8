"""The policy file format: its schema, and conversion to and from learned rules."""
