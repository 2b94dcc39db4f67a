"""Token files, the validation split and batches."""
