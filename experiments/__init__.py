"""Benchmarks and ablations. Run them from the repository root: python -m experiments.NAME."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parent.parent
PHOTO_DIRECTORY = REPOSITORY_ROOT / "configs" / "photos"
VALIDATION_PHOTO_PATH = PHOTO_DIRECTORY / "validation" / "chelsea.webp"
