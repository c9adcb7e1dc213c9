"""`generate`: a frozen plan of the call, and the decoding that carries it out."""
