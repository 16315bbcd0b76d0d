"""Process set-up, GPU driver queries and background threads."""
