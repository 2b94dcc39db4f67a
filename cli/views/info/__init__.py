"""What `tfm info` draws."""
