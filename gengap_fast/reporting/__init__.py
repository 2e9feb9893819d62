"""Pictures of results. Matplotlib is imported only from here."""
