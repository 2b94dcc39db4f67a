"""From a user's files to documents and pairs."""
