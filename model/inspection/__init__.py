"""What happens inside a forward pass, as numbers."""
