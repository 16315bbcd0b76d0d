"""A module that digest_plugin.py imports."""


def get_power():
    return 2


def get_unused():
    return 5
