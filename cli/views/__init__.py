"""Numbers in, rich renderables out. Shared by printing, the explorer and the exports."""
