"""Synthetic degradations. `jaxrestore.data.synthesis` applies them as a config specifies.

Images are float32 arrays of (height, width, channels), with a nominal range of [0, 1]. The order of
the random draws is part of each function's behavior, since a resumed run must repeat its samples.
"""
