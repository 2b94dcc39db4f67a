"""Where a report goes: the terminal, a notebook, or a file of any format."""
