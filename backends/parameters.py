"""Kernel arguments as the array of addresses that pointer-based drivers take."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any


class Parameters:
    """The arguments of one launch, packed once so that a repeat only writes new pointers.

    The driver reads them during the launch call, which releases the GIL: hold `lock` across
    `point_at` and that call.
    """

    def __init__(self, arguments: Sequence[int | bytes | ctypes.Array[Any] | None]) -> None:
        """An int is a pointer, and a ctypes array is read anew at each launch."""
        self.pointers = [argument for argument in arguments if isinstance(argument, int)]
        self.lock = threading.Lock()
        self._format = struct.Struct(f"{len(self.pointers)}Q")
        self._slots = ctypes.create_string_buffer(self._format.size)
        self._values = []
        addresses = []
        next_slot = ctypes.addressof(self._slots)
        for argument in arguments:
            if isinstance(argument, int):
                addresses.append(next_slot)
                next_slot += 8
            else:
                if not isinstance(argument, ctypes.Array):
                    argument = ctypes.create_string_buffer(argument or bytes(8))
                self._values.append(argument)
                addresses.append(ctypes.addressof(argument))
        self._table = (ctypes.c_void_p * len(addresses))(*addresses)
        self.address = ctypes.addressof(self._table)

    def point_at(self, pointers: Sequence[int]) -> None:
        self._format.pack_into(self._slots, 0, *pointers)
