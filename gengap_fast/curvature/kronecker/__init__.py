"""K-FAC and EK-FAC: a diagonal in the eigenbasis of each layer's Kronecker factors.

K-FAC's diagonal is the outer product of the factors' spectra. EK-FAC's is the Fisher's own.
"""
