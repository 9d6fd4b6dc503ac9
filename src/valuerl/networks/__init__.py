"""Neural networks, written once for JAX and NumPy arrays."""
