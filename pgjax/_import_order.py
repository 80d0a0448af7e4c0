"""Repair NumPyro after an import order that breaks it.

ArviZ 1.x registers `numpyro` as a lazy module. Importing `numpyro.distributions` next runs that
package twice, and the copy that is kept lacks its submodules, which `numpyro.factor` needs.
"""

import sys

import numpyro.distributions

for _name, _module in list(sys.modules.items()):
    _package, _, _child = _name.rpartition(".")
    if _package == "numpyro.distributions" and not hasattr(numpyro.distributions, _child):
        setattr(numpyro.distributions, _child, _module)
