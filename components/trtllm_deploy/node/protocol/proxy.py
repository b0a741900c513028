"""Moved to `gateway`."""

from .gateway import *  # noqa: F403
