"""All tables, sentences and plots."""
