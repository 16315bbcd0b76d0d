"""Trained models: our file format, the authors' formats, and finding one by name."""
