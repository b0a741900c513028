"""A GPU-less lab: real hosts and networks on one Linux machine. Start at `core.Lab`.

This file imports nothing, because Pulumi starts the stand-in plugins from here on every run.
"""
