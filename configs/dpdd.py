"""EAMamba for defocus deblurring, on DPDD.

For dual-pixel input, add --model.dual-pixel --model.in-channels 6.
"""

from jaxrestore.config import Config, Data

config = Config(task="deblur", data=Data(layout="dpdd"))
