"""The full-screen explorer that -i opens, and a cursor for each command that has one."""
