"""The tours that `tfm demo` gives, and the data that they learn from."""
