"""EAMamba for outdoor dehazing, on RESIDE's outdoor training set (OTS)."""

from jaxrestore.config import load_config

config = load_config("reside_its").changed({"data.subset": "ots", "validation.subset": "outdoor"})
