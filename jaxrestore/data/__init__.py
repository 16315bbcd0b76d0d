"""The input pipeline: finds image pairs, caches their pixels, and samples degraded patches."""
