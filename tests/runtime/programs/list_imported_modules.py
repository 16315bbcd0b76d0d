"""Traces a network, and prints the names of all imported modules."""

import sys

import jaxscan  # noqa: F401
from jaxrestore import models

models.build(models.EAMambaConfig(depths=(0, 1), refinement=0)).get_variable_shapes()
print(*sys.modules)
