"""Reports, made from run folders alone. Nothing here imports JAX."""
