"""The ops. Each has a public function, a reference implementation in JAX, and kernels."""
