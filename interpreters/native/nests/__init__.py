"""Loop nests, the general kind of kernel: from expressions to vector code."""
