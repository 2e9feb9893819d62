"""The public quantities: thin formulas over the layers below."""
