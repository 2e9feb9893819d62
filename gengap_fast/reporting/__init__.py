"""Pictures of results, and the report. Matplotlib is imported only from here, and on use."""
