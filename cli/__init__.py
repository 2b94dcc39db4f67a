"""The `tfm` command: parses arguments, calls the library and prints."""
