"""EAMamba for indoor dehazing, on RESIDE's indoor training set (ITS)."""

from jaxrestore.config import Config, Data, Validation

config = Config(
    task="dehaze", data=Data(layout="reside", subset="its"), validation=Validation(subset="indoor")
)
