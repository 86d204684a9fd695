"""Starts the GPU simulator. Python imports this module at startup if its directory is on `PYTHONPATH`."""

import atexit
import json
import os

from tests.fakes.gpu.install import OPTIONS_VARIABLE, simulate

_simulation = simulate(**json.loads(os.environ[OPTIONS_VARIABLE]))
gpu = _simulation.__enter__()
atexit.register(_simulation.__exit__, None, None, None)
