"""An executable on one device: its kernels, weights and arena, and the replays that use them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.gpu.commands import Address, Space
from treadle.runtime.gpu.driver import Driver, Step
from treadle.runtime.gpu.memory import Pointer
from treadle.runtime.gpu.program import DeviceCode
from treadle.runtime.gpu.recording import FAULT_RECORD, Recording
from treadle.runtime.gpu.tensor import bytes_of
from treadle.runtime.tensor import address


class Resident:
    """All calls share one arena, since the device runs them one after the other."""

    def __init__(self, code: DeviceCode, constants: Sequence[NDArray[Any]], driver: Driver) -> None:
        self.code, self.driver, self._constants = code, driver, constants
        self._program = driver.load(code)
        self._numbers = {(address(array), array.nbytes): n for n, array in enumerate(constants)}
        self._weights: dict[int, Pointer] = {}
        self._arena, self._arena_bytes = driver.allocate(0), 0
        self._fault, self._is_fault_clear = driver.allocate(FAULT_RECORD.size), False
        self._steps: WeakKeyDictionary[Recording, list[Step]] = WeakKeyDictionary()

    def uploaded(self, array: NDArray[Any]) -> Pointer:
        """A copy of a contiguous array. That of a weight is made once, and must not be changed."""
        number = (
            None if array.flags.writeable else self._numbers.get((address(array), array.nbytes))
        )
        return self.copied(array) if number is None else self._weight(number)

    def copied(self, array: NDArray[Any]) -> Pointer:
        pointer = self.driver.allocate(array.nbytes)
        if array.size:
            self.driver.write(pointer, bytes_of(array))
        return pointer

    def _weight(self, number: int) -> Pointer:
        with self.driver:
            if number not in self._weights:
                self._weights[number] = self.copied(self._constants[number])
            return self._weights[number]

    def replay(self, recording: Recording, operands: Sequence[Pointer]) -> None:
        """Queue the work. This waits for it only if a kernel can fail."""
        with self.driver as driver:
            steps = self._steps.get(recording) or self._prepared(recording)
            if recording.can_fail:
                if not self._is_fault_clear:
                    driver.write(self._fault, np.zeros(FAULT_RECORD.size, np.uint8))
                self._is_fault_clear = False
            for step in steps:
                step(operands)
            if not recording.can_fail:
                driver.flush()
                return
            driver.read(record := np.empty(FAULT_RECORD.size, np.uint8), self._fault)
            if (error := recording.error(record.tobytes())) is not None:
                raise error
            self._is_fault_clear = True

    def _prepared(self, recording: Recording) -> list[Step]:
        if recording.arena_bytes > self._arena_bytes:
            self._steps.clear()  # they point into the old arena
            self._arena, self._arena_bytes = self._fault, 0  # so that its memory can be reused
            self._arena = self.driver.allocate(recording.arena_bytes)
            self._arena_bytes = recording.arena_bytes
        steps = self._steps[recording] = self._program.prepare(recording.commands, self._located)
        return steps

    def _located(self, memory: Address) -> Pointer:
        if memory.space is Space.WEIGHT:
            return self._weight(memory.number).advanced(memory.offset)
        return self._fault if memory.space is Space.FAULT else self._arena.advanced(memory.offset)
