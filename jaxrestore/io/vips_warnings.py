"""Collects the warnings of libvips for one image, in a process of its own.

All threads share one buffer of libvips messages, and any of them can clear it, so a message that
is read in a threaded process can be missing or belong to another file.
"""

import logging
import subprocess
import sys

import pyvips


def collect_decoder_warnings(data: bytes) -> str:
    """Returns what libvips reports when it decodes the image file `data` strictly.

    Raises:
        subprocess.CalledProcessError: If the decoding process fails.
    """
    process = subprocess.run(
        [sys.executable, "-P", __file__], input=data, capture_output=True, check=True
    )
    return process.stderr.decode(errors="replace")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")  # The TIFF loader only logs its warnings.
    try:
        pyvips.Image.new_from_buffer(sys.stdin.buffer.read(), "", fail_on="warning").avg()
    except pyvips.Error as error:
        print(error.detail, file=sys.stderr)
