"""Runs trained models on images of any size, and on directories of files."""
