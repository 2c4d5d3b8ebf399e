"""A kind of thread that a cluster treats apart."""

import threading


class LockstepThread(threading.Thread):
    """It starts on all ranks or on none, so its collectives may go on though its cell has failed."""
