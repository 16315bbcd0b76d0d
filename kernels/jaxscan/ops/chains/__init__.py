"""The per-pixel layers before and after a token mixer, each chain as one op."""
