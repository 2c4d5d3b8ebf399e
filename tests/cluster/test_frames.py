import gc
import traceback
from concurrent.futures import ThreadPoolExecutor

from parakit.cluster.rank import frames


def test_no_collection_runs_while_another_threads_stack_is_read():
    """One that did could let that thread run on, and free the frame that is being read."""
    callers, thresholds = set(), gc.get_threshold()

    def note(phase, info):
        callers.update(frame.f_code.co_name for frame, _ in traceback.walk_stack(None))

    gc.callbacks.append(note)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(1) as pool:
            lines = [pool.submit(frames.main_threads_line).result(60) for _ in range(20)]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert all("pool.submit" in source for _, source in lines)
    assert callers
    assert "users_line" not in callers
    assert gc.isenabled()
