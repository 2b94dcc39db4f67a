"""The full-screen explorer that -i opens."""
