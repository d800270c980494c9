"""One file for each kind of kernel. `registry` picks the kind for an instruction."""
