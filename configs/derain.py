"""EAMamba for deraining, on Rain13K."""

from jaxrestore.config import Config, Validation

config = Config(task="derain", validation=Validation(subset="rain100h"))
