"""How kernels are compiled, the operations that they are built from, and the tables that they share."""
