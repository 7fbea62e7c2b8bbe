"""One module per input format, and the partitioning of files over ranks."""
