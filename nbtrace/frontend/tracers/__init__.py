"""The values that user code holds while it is traced or differentiated."""
