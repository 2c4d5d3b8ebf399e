"""The main loop of a dry run's process."""

from __future__ import annotations

import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from parakit.sharding.simulate.failure import Failure
from parakit.sharding.simulate.trace import Trace
from parakit.sharding.simulate.tracing.kernels import NeedsValuesError
from parakit.sharding.simulate.tracing.tracer import Tracer


def main(descriptor: int) -> NoReturn:
    """Answers requests until the connection closes."""
    gc.freeze()  # A fork must not collect its parent's garbage, which may own files and processes.
    gc.disable()
    sys.stdout = sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    warnings.simplefilter("ignore")
    if threading.current_thread() is threading.main_thread():
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # An interrupted caller ends this process.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A new thread has none of the caller's no_grad, default device or dispatch modes.
    thread = threading.Thread(target=_serve, args=(Connection(descriptor),))
    thread.start()
    thread.join()
    os._exit(0)


def _serve(connection: Connection) -> None:
    try:
        torch.set_num_threads(1)
        torch.compiler.set_stance("force_eager")
        step, batch, dtype = connection.recv()
        torch.set_default_dtype(dtype)
        tracer = Tracer(step, batch)
        while True:
            plan, device, shortcuts = connection.recv()
            reply: Trace | Failure
            try:
                reply = tracer.trace(plan, device, shortcuts)
            except Exception as error:
                needs_values = isinstance(error, NeedsValuesError)
                reply = Failure.of(error, is_refusal=not tracer.has_begun, needs_values=needs_values)
            connection.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
