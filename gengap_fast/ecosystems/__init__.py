"""The conventions of other libraries, one module for each. None of them is imported here."""
