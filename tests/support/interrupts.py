"""Ctrl-C where Python looks for signals: as a function starts, and as a builtin returns."""

import gc
import sys

import pytest

# Python ignores an exception in a finalizer, Ctrl-C too.
quiet_finalizers = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def everywhere(call):
    """Interrupts it once for each place. The traceback lives on, as a notebook's last one does."""
    done, count = set(), -1

    def strike(frame, event, builtin):
        if event == "c_return" and builtin.__name__ == "__enter__":
            return  # Only Python 3.14 looks here, by a fault of its own (CPython's gh-148874).
        if event in ("call", "c_return") and frame.f_code is not everywhere.__code__:
            place = frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
            if place not in done:
                done.add(place)
                raise KeyboardInterrupt

    while count < (count := len(done)):
        caught = None
        try:
            gc.disable()  # Other tests' garbage has finalizers too.
            sys.setprofile(strike)
            call()
        except KeyboardInterrupt as interruption:
            caught = interruption
        finally:
            sys.setprofile(None)
            gc.enable()
        yield caught
