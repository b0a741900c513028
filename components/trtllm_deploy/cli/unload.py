"""`trtllm-deploy unload`"""

from .load import run as run
