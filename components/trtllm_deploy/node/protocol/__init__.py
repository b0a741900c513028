"""The records that cross SSH and are stored on hosts, and their ids. Nothing here does I/O.

This is the only part of `node` that the Pulumi program and the command import.
"""

# ruff: noqa: F403

from .claims import *
from .codec import *
from .gateway import *
from .members import *
from .metrics import *
from .places import *
from .requirements import *
from .servers import *
from .slots import *
from .sources import *
from .units import *
