"""A package, so that the tests can import their shared helpers."""
