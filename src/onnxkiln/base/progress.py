"""Progress bars, which show on a terminal only and leave nothing behind."""

import threading

from tqdm import tqdm


class Progress(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread of its own, which would outlive it

    def __init__(self, what: str, total: int | None, unit: str) -> None:
        super().__init__(desc=what, total=total, unit=unit, leave=False, disable=None)


Progress.set_lock(threading.RLock())  # the default is shared between processes, and needs a semaphore
