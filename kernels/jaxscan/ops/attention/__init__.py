"""PixMamba's attention over scan directions."""
