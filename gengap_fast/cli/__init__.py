"""The `gengap` command."""
