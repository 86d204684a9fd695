"""Train, evaluate, attack and export an image classifier.

Each pipeline step is a function in this package, and a `trainyard` command of the same name. Importing the package
does not import PyTorch: each step imports its libraries when it is called.
"""

__version__ = "0.3.0"

from trainyard.errors import InputError, TrainyardError  # noqa: F401
from trainyard.steps.registry import *  # noqa: F403
