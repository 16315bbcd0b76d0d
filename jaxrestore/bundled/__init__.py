"""The bundled weights, and the model cards that `jaxrestore models` prints."""

from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).parent
