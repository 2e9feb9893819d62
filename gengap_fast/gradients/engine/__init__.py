"""The loops over batches and tiles, with their memory, ranks and resuming."""
