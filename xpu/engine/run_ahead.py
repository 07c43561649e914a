"""Whether to launch a step with drafts before the one that is running has been checked.

Such a step assumes that every guess so far is right. If that holds, the device has not waited for
the host. If not, the step is lost, but the host prepares the next one meanwhile. So it pays when
the chance of a wrong guess is below the host's time as a share of the device's.
"""

import statistics
from collections import deque

_FIRST_HOST_SHARE = 0.5  # until it is measured
_FIRST_MISS_RATE = 0.5  # So the first draft is checked before any step runs ahead.
_RATE_WEIGHT = 1 / 8  # of the latest step
_NUM_SAMPLES = 5


class RunAhead:
    def __init__(self) -> None:
        self._miss_rate = _FIRST_MISS_RATE  # of whole drafts
        self._host_shares: deque[float] = deque(maxlen=_NUM_SAMPLES)

    @property
    def pays(self) -> bool:
        return self._miss_rate < statistics.median_low(self._host_shares or [_FIRST_HOST_SHARE])

    def record_drafts(self, num_drafts: int, num_right: int) -> None:
        self._miss_rate += _RATE_WEIGHT * (1 - num_right / num_drafts - self._miss_rate)

    def record_times(self, host_seconds: float, device_seconds: float) -> None:
        """Of a step for which the device has waited."""
        if device_seconds > 0:
            self._host_shares.append(host_seconds / device_seconds)
