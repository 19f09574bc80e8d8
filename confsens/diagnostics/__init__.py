"""Checks on the data and the fits. They return tables and coded findings."""
