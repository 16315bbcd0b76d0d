"""Readers and writers of image and video files, and of their metadata."""
