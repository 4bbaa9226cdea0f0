"""The names that a package imports on first use."""

import subprocess
import sys
from importlib import import_module

import pytest


@pytest.mark.parametrize("name", ["specloop", "specloop.audit", "specloop.evaluation", "specloop.planning"])
def test_every_export_loads_and_no_other_name_does(name):
    package = import_module(name)
    assert package.__all__ and all(getattr(package, each) is not None for each in package.__all__)
    with pytest.raises(AttributeError, match=f"module '{name}' has no attribute 'Enigne'"):
        package.Enigne  # noqa: B018


def test_importing_the_packages_loads_no_torch():
    program = "import sys, specloop.audit, specloop.evaluation, specloop.planning; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
