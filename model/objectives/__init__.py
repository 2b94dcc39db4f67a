"""What is learned, one file each. objective.py says what they share, and table.py lists them."""
