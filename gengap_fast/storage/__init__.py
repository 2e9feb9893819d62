"""Files that are written whole, and the fingerprints that say whose they are."""
