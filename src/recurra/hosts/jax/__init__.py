"""Networks as functions of JAX arrays, which its transformations can see into."""
