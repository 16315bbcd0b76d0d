"""Exits while a scan is still queued behind slow matmuls."""

import jax
import jax.numpy as jnp

import jaxscan


def scan_after_matmuls(matrix):
    u = jax.lax.fori_loop(0, 60, lambda _, x: x @ matrix, matrix)[None]
    return jaxscan.selective_scan(u, u, -matrix[:, :2], u[..., None, :2], u[..., None, :2])


if __name__ == "__main__":
    jax.jit(scan_after_matmuls)(jnp.eye(1024))
