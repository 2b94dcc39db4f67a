"""Hugging Face folders: loading and exporting, by one table of names for each family."""
