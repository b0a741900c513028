"""The one client of the Hugging Face hub. The controller uses it too, so it knows of no host."""

from .client import Client as Client
