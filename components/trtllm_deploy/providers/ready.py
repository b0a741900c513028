"""State of earlier releases names this provider, so Pulumi needs it to delete that resource."""

from .base import Provider


class ReadyProvider(Provider):
    pass
