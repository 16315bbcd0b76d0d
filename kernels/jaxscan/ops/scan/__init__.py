"""The selective scan, alone and as a multi-head layer."""
