"""PixMamba: one branch on patches and one on pixels."""
