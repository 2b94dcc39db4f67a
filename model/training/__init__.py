"""From data and a budget to trained weights."""
