"""Ends the program without a traceback when Pulumi stops it after a failed step."""

import os
import signal
import threading
from typing import Any

from pulumi.runtime import settings

_to_exception = settings.grpc_error_to_exception


def install() -> None:
    """Pulumi cancels the program's open calls and interrupts it. Either may arrive first."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _end)
        settings.grpc_error_to_exception = _interrupt_if_cancelled  # the SDK has no hook for this


def _end(*_: object) -> None:
    os._exit(130)


def _interrupt_if_cancelled(exn: Any) -> Exception:
    if exn.code().name == "CANCELLED":
        os.kill(os.getpid(), signal.SIGINT)
    return _to_exception(exn)
