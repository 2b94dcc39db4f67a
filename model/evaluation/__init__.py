"""A model and data in, named metrics out."""
