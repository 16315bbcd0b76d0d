"""Layer norm, with an optional gate."""
