"""An invalid config file: the field is named `steps`."""

from jaxrestore.config import Config

config = Config(step=3)
