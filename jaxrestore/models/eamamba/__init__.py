"""EAMamba: a U-Net and a super-resolution network of multi-head selective scans."""
