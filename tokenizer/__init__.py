"""From files to text to token ids, and back. Never imports torch."""
