"""What drafts cost on this device and model, from the times of recent steps.

The unit is the time of a step that only decodes the same sequences. A further row costs little on a
GPU, more on a CPU, and most in a mixture of experts, where it brings in weights of its own.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Collection
from typing import Literal, NamedTuple, TypeAlias

from xpu.engine.config import EngineConfig
from xpu.engine.sequence import Sequence

_MIN_SAMPLES = 2  # One step may have been interrupted.
_MAX_SAMPLES = 5
_UNIT_LIFETIME = 128  # steps, after which the unit is measured again
_UNTIMED_STEPS = 32  # that may have drafts meanwhile
_COST_HALF_LIFE = 500  # steps without a sample, so that what was too slow gets another try
_OPTIMISM = 0.7  # for a size of step whose cost is inferred from that of other sizes
_STEPS_PER_LOSS = 100  # without such tries, for each unit that the last one has lost
_CONTEXT_CLASS = 256  # tokens. Contexts are told apart by powers of two of it.

# A step that checks drafts, one of the draft model, or a token in a long chunk of that model.
Work: TypeAlias = Literal["check", "guess", "read"]
_Kind: TypeAlias = tuple[Work, int, bool]  # with a Load's `num_seqs` and `has_masks`


class Load(NamedTuple):
    """What the time of a step depends on, apart from its drafts."""

    num_seqs: int  # with padding
    context_class: int
    has_masks: bool

    @classmethod
    def of(cls, sequences: Collection[Sequence], config: EngineConfig) -> "Load":
        num_tokens = sum(len(sequence.token_ids) for sequence in sequences)
        return cls(
            config.padded_decodes(len(sequences)),
            (num_tokens // _CONTEXT_CLASS).bit_length(),
            any(sequence.constraint for sequence in sequences),
        )


class _Samples:
    def __init__(self) -> None:
        self.values: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self.last_step = 0

    def add(self, step: int, value: float) -> None:
        self.values.append(value)
        self.last_step = step

    @property
    def typical(self) -> float | None:
        return statistics.median_low(self.values) if len(self.values) >= _MIN_SAMPLES else None


class StepCosts:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._num_steps = 0
        self._trusted_until = 0
        self._cautious_until = 0.0
        self._decode_seconds: defaultdict[Load, _Samples] = defaultdict(_Samples)
        self._costs: defaultdict[_Kind, dict[int, _Samples]] = defaultdict(dict)  # then by rows

    def count_step(self) -> None:
        self._num_steps += 1

    def needs_unit(self, load: Load) -> bool:
        """Whether the next step should only decode, so that drafts can be timed against it."""
        if not self._config.measures_steps or self._unit_samples(load).typical:
            return False
        return self._num_steps >= self._trusted_until

    def record_decodes(self, load: Load, seconds: float) -> None:
        self._unit_samples(load).add(self._num_steps, seconds)

    def in_units(self, load: Load, seconds: float) -> float:
        """It is 0 while the unit is not known."""
        unit = self._unit_samples(load).typical
        return seconds / unit if unit else 0

    def record(self, work: Work, load: Load, seconds: float, num_rows: int = 0) -> None:
        unit = self._unit_samples(load).typical
        if unit:
            self._trusted_until = self._num_steps + _UNTIMED_STEPS
            by_rows = self._costs[work, load.num_seqs, load.has_masks]
            samples = by_rows.setdefault(num_rows, _Samples())
            was_a_try = not samples.typical or self._num_half_lives(samples)
            if work == "check" and was_a_try:
                loss = max(seconds / unit - self.of(work, load, num_rows), 0)
                self._cautious_until = self._num_steps + _STEPS_PER_LOSS * loss
            while was_a_try and len(samples.values) > 1:  # Old times do not outvote the new one.
                samples.values.popleft()
            samples.add(self._num_steps, seconds / unit)

    def of(self, work: Work, load: Load, num_rows: int = 0) -> float:
        """`num_rows` are those of a check, with their padding.

        What has not been measured lately errs on the low side, since only what is tried is timed.
        """
        is_cautious = self._num_steps < self._cautious_until
        measured = {}
        for rows, samples in self._costs[work, load.num_seqs, load.has_masks].items():
            typical = samples.typical
            if typical:
                least = 1 if work == "check" else 0
                num_half_lives = 0 if is_cautious else self._num_half_lives(samples)
                measured[rows] = least + (typical - least) * 0.5**num_half_lives
        if num_rows in measured:
            return measured[num_rows]
        estimate = self._estimate(work, load, num_rows)
        if not measured:
            return estimate
        row_cost = min((cost - 1) / max(rows - load.num_seqs, 1) for rows, cost in measured.items())
        if not is_cautious:
            row_cost *= _OPTIMISM
        return max(estimate, 1 + row_cost * (num_rows - load.num_seqs))

    def _num_half_lives(self, samples: _Samples) -> int:
        return (self._num_steps - samples.last_step) // _COST_HALF_LIFE

    def _unit_samples(self, load: Load) -> _Samples:
        samples = self._decode_seconds[load]
        if self._num_steps > samples.last_step + _UNIT_LIFETIME:
            samples.values.clear()
        return samples

    def _estimate(self, work: Work, load: Load, num_rows: int) -> float:
        config = self._config
        unit = 1 + config.row_cost * load.num_seqs
        if work == "check":
            return (1 + config.draft_step_cost + config.row_cost * num_rows) / unit
        if work == "guess":
            return config.draft_model_cost
        return config.draft_model_cost * config.row_cost / unit
