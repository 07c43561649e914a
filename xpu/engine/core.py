"""The engine's loop, a step at a time: schedule, launch, and deliver the tokens."""

import time
from collections import OrderedDict
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpu.core.errors import Error
from xpu.engine.batch import StepShape
from xpu.engine.block_manager import BlockManager
from xpu.engine.config import EngineConfig
from xpu.engine.draft_model import DraftModel
from xpu.engine.masks import MaskFinder
from xpu.engine.model_runner import Decoder, Launched, ModelRunner
from xpu.engine.run_ahead import RunAhead
from xpu.engine.sampler import NO_TOKEN, top_logprobs_in
from xpu.engine.scheduler import Scheduler, Step
from xpu.engine.scores import score_rows
from xpu.engine.sequence import Sequence
from xpu.engine.speculation import Drafter
from xpu.interop.array import Array

# A constrained sequence needs its last token on the host, and so sits out every other overlapped
# step. Steps stop overlapping once one in so many sequences is constrained.
_CONSTRAINED_SHARE = 8


class _Wanted(NamedTuple):
    """The rows of a step's hidden states whose logits a sequence wants."""

    sequence: Sequence
    rows: range


class _Check(NamedTuple):
    """A step with drafts that has been launched."""

    step: Step
    launched: Launched


class _Results(NamedTuple):
    rows: NDArray[np.int32]  # as `sample` lays them out
    token_ids: list[int]
    logprobs: list[float]

    @classmethod
    def of(cls, launched: Launched) -> "_Results":
        rows = launched.wait()
        return cls(rows, rows[:, 0].tolist(), rows[:, 1].view(np.float32).tolist())


class ModelUpdate:
    """A change of the weights. Its outcome is None, or what `swap` has raised."""

    def __init__(self, swap: Callable[[], Decoder], tag: object) -> None:
        self.swap = swap
        self.tag = tag
        self.outcome: SimpleQueue[BaseException | None] = SimpleQueue()


class EngineCore:
    """For one thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        config: EngineConfig,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.model_tag: object = None
        # An update of the model that waits for the scheduler to empty, and all that came after it.
        self.held: OrderedDict[Sequence | ModelUpdate, None] = OrderedDict()
        self._runner = runner
        self._config = config
        self._masks = MaskFinder()
        self.drafter = Drafter(config, self._masks, draft_model, scheduler.blocks.has_states)
        scheduler.on_release = self.drafter.forget
        self._in_flight: Launched | None = None
        self._run_ahead = RunAhead()
        self._ahead: _Check | None = None  # launched before the step before it was checked
        self._is_idle = False  # whether the last step had nothing to launch

    @property
    def has_work(self) -> bool:
        return self._is_busy or bool(self.held)

    @property
    def _is_busy(self) -> bool:
        scheduler = self.scheduler
        return bool(scheduler.running or scheduler.waiting or self._in_flight or self._ahead)

    @property
    def block_managers(self) -> list[BlockManager]:
        """The model's, and then that of any draft model."""
        draft_model = self.drafter.model
        return [self.scheduler.blocks, *([draft_model.blocks] if draft_model else [])]

    def clear_cache(self) -> None:
        for blocks in self.block_managers:
            blocks.clear()

    def warm_up(self, shapes: list[StepShape], draft_model_shapes: list[StepShape]) -> None:
        """Plan steps of these shapes, and compile their kernels."""
        self._deliver_in_flight()
        if self.scheduler.blocks.reserve_any():
            for shape in shapes:
                self._runner.warm_up(shape)
        draft_model = self.drafter.model
        if draft_model and draft_model.blocks.reserve_any():
            draft_model.acceptances.clear()  # Made-up texts say nothing about real ones.
            for shape in draft_model_shapes:
                draft_model.runner.warm_up(shape)

    def add(self, sequence: Sequence) -> None:
        sequence.model_tag = self.model_tag
        if self.held:
            self.held[sequence] = None
        else:
            self._start(sequence)

    def add_update(self, update: ModelUpdate) -> None:
        self.held[update] = None

    def cancel(self, sequence: Sequence) -> None:
        """After a fork it may be the parent's, and then its pages are not this cache's."""
        if sequence in self.held:
            del self.held[sequence]
            sequence.close()
        elif sequence in self.scheduler.running or sequence in self.scheduler.waiting:
            self._masks.cancel(sequence)
            self.scheduler.finish(sequence)

    def step(self) -> None:
        """With overlap, it delivers the tokens of the step before the one that it launches."""
        self._release_held()
        if self._ahead and self._check_ahead(*self._ahead):
            return
        has_pending = self._in_flight and self._in_flight.rows
        if has_pending and self.drafter.expects_drafts(self.scheduler.running):
            self._deliver_in_flight()  # Drafts follow a known token.
        for sequence, error in self._masks.collect(self._is_idle).items():
            self.scheduler.finish(sequence, error)
        was_overlapped, num_planned = self._in_flight is not None, self._runner.num_planned
        start = time.perf_counter()
        step = self.scheduler.schedule()
        if not step.prefills:
            step = self.scheduler.with_drafts(step, self.drafter.propose(step.decodes))
        load = self.drafter.load_of(step)
        self._run(step, start)
        if load:
            # One that starts or ends the overlap has waited for no step, or for two.
            is_usual = was_overlapped == (self._in_flight is not None)
            is_usual &= self._config.measures_steps and num_planned == self._runner.num_planned
            self.drafter.record(step, load, time.perf_counter() - start if is_usual else None)

    def abandon(self, error: BaseException) -> None:
        """Fail every sequence, and forget the cache."""
        self._in_flight = self._ahead = None
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.finish(sequence, error)
        self.clear_cache()

    def close(self, error: BaseException) -> None:
        self.abandon(error)
        for entry in self.held:
            if isinstance(entry, Sequence):
                entry.close(error)
            else:
                entry.outcome.put(error)
        self._masks.close()

    def _start(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        if sequence.constraint and not sequence.finish_reason:
            self._masks.start(sequence, [])

    def _release_held(self) -> None:
        while self.held:
            entry = next(iter(self.held))
            if isinstance(entry, ModelUpdate) and self._is_busy:
                return
            del self.held[entry]
            if isinstance(entry, ModelUpdate):
                self._update_model(entry)
            else:
                entry.model_tag = self.model_tag
                self._start(entry)

    def _update_model(self, update: ModelUpdate) -> None:
        self.scheduler.blocks.forget_prefixes()  # Even a swap that fails may have changed weights.
        try:
            model = update.swap()
        except BaseException as error:
            update.outcome.put(error)
            return
        if model is not self._runner.model:
            self._runner.set_model(model)
        self.model_tag = update.tag
        update.outcome.put(None)

    def _run(self, step: Step, start: float) -> None:
        """`start` is the time at which the host began to prepare it."""
        self._is_idle = not (step.decodes or step.prefills)
        launched = None if self._is_idle else self._launch(step)
        launch_time, device_was_idle = time.perf_counter(), self._in_flight is None
        self._deliver_in_flight()
        if launched is None:
            return
        if step.has_drafts:
            results_time = self._check(step, launched)
            if self._config.measures_steps and device_was_idle:
                host_seconds = launch_time - start + time.perf_counter() - results_time
                self._run_ahead.record_times(host_seconds, results_time - launch_time)
            return
        num_constrained = 0
        for sequence, row in launched.rows.items():
            sequence.pending_row = row
            if sequence.mask:
                sequence.mask = None
                num_constrained += 1
        are_few = num_constrained * _CONSTRAINED_SHARE <= len(launched.rows)
        if self._config.overlaps_steps and are_few:
            self._in_flight = launched
        else:
            self._deliver(launched)

    def _check(self, step: Step, launched: Launched) -> float:
        """Deliver a step with drafts, and maybe launch the next one first.

        It returns the time at which the results came.
        """
        scheduler = self.scheduler
        if self._config.overlaps_steps and self._run_ahead.pays and scheduler.can_run_ahead(step):
            next_step = scheduler.ahead_of_text(self.drafter.propose_ahead(step))
            if next_step and (next_launched := self._launch(next_step)):
                self._ahead = _Check(next_step, next_launched)
        results = _Results.of(launched)
        results_time = time.perf_counter()
        self._deliver_drafts(step, launched.rows, results)
        return results_time

    def _check_ahead(self, step: Step, launched: Launched) -> bool:
        """Deliver the step that ran ahead. It returns False if all of that is lost."""
        self._ahead = None
        valid = self.scheduler.still_valid(step)
        if not valid.prefills:
            self._in_flight = launched._replace(rows={})  # Nobody waits for it.
            return False
        self._check(valid, launched)
        self.drafter.costs.count_step()  # Untimed, or its size would seem cheaper than the others.
        return True

    def _launch(self, step: Step) -> Launched | None:
        try:
            launched = self._runner.launch(step)
            if not step.has_drafts:
                self.scheduler.advance(step)
            if launched.hidden_states is not None:
                self._give_logits(step, launched.hidden_states)
        except (Error, MemoryError) as error:
            for sequence in step.sequences():
                self.scheduler.finish(sequence, error)
            return None
        return launched

    def _give_logits(self, step: Step, hidden_states: Array) -> None:
        wanted, first_row = [], 0
        for sequence, start, end, *_ in step.prefills:
            positions = sequence.wanted_logits
            first, last = positions.start, min(positions.stop, end)
            if first < last:
                wanted.append(
                    _Wanted(sequence, range(first_row + first - start, first_row + last - start))
                )
            first_row += end - start
        self._score([entry for entry in wanted if entry.sequence.scores], hidden_states)
        for sequence, rows in wanted:
            if sequence.logits_reader:
                self._read(sequence, rows, hidden_states)
            if sequence.is_whole:
                self.scheduler.finish(sequence)

    def _score(self, wanted: list[_Wanted], hidden_states: Array) -> None:
        """The rows of all sequences go through the model's head together."""
        if not wanted:
            return
        next_tokens: list[int] = []
        for sequence, rows in wanted:
            first = sequence.wanted_logits.start + 1
            next_tokens += sequence.token_ids[first : first + len(rows)]
        token_ids = np.array(next_tokens, np.int32)
        all_rows = np.concatenate([np.arange(rows.start, rows.stop) for _, rows in wanted])
        wants_top = any(sequence.params.top_logprobs for sequence, _ in wanted)
        blocks, done = [], 0
        for logits in self._runner.logits_of(hidden_states, all_rows):
            blocks.append(score_rows(logits, token_ids[done : done + len(logits)], wants_top))
            done += len(logits)

        ends = np.cumsum([len(rows) for _, rows in wanted])
        for (sequence, _), scores in zip(
            wanted, np.split(np.concatenate(blocks), ends), strict=False
        ):
            is_nan = np.isnan(scores[:, 1].view(np.float32))
            if is_nan.any():
                position = sequence.wanted_logits.start + 1 + int(is_nan.argmax())
                self.scheduler.finish(sequence, _not_finite(position))
            else:
                sequence.add_scores(scores)
                self.scheduler.blocks.store_scores(sequence)

    def _read(self, sequence: Sequence, rows: range, hidden_states: Array) -> None:
        assert sequence.logits_reader is not None
        try:
            for logits in self._runner.logits_of(hidden_states, np.arange(rows.start, rows.stop)):
                sequence.logits_reader(sequence.wanted_logits.start, logits)
                sequence.wanted_logits = sequence.wanted_logits[len(logits) :]
        except Exception as error:
            self.scheduler.finish(sequence, error)

    def _deliver_in_flight(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if launched:
            self._deliver(launched)

    def _deliver(self, launched: Launched) -> None:
        results = _Results.of(launched)
        for sequence, row in launched.rows.items():
            sequence.pending_row = None
            if not sequence.is_done:  # It may have ended while this step ran.
                self._deliver_token(sequence, results, row)
                self._start_mask(sequence, 1)

    def _deliver_drafts(self, step: Step, rows: dict[Sequence, int], results: _Results) -> None:
        """Each sequence gets the drafted tokens that it has sampled too, and one token more."""
        counters, num_right = self.scheduler.counters, 0
        for chunk in step.prefills:
            sequence, draft, first_row = chunk.sequence, chunk.draft, rows[chunk.sequence]
            if sequence.is_done:  # The next step has failed to launch.
                continue
            sampled = results.token_ids[first_row : first_row + len(draft)]
            num_agreed = next((k for k in range(len(draft)) if sampled[k] != draft[k]), len(draft))
            self.scheduler.confirm(chunk, num_agreed)
            counters.drafted_tokens += len(draft)
            sequence.mask = None
            for index in range(num_agreed + 1):
                if not sequence.is_done:
                    counters.accepted_tokens += index < num_agreed
                    self._deliver_token(sequence, results, first_row + index)
            self._start_mask(sequence, num_agreed + 1)
            num_right += num_agreed == len(draft) > 0
        self._run_ahead.record_drafts(len(step.prefills), num_right)

    def _deliver_token(self, sequence: Sequence, results: _Results, row: int) -> None:
        token_id = results.token_ids[row]
        if token_id == NO_TOKEN:
            self.scheduler.finish(sequence, _not_finite(len(sequence.token_ids)))
            return
        try:
            sequence.append(token_id)
        except BaseException as error:  # Its tokenizer may panic, which is no Exception.
            self.scheduler.finish(sequence, error)
            return
        top_logprobs = top_logprobs_in(results.rows[row]) if sequence.params.top_logprobs else None
        self.scheduler.counters.output_tokens += 1
        sequence.deliver(results.logprobs[row], top_logprobs)
        if sequence.finish_reason:
            self.scheduler.finish(sequence)

    def _start_mask(self, sequence: Sequence, num_new_tokens: int) -> None:
        if sequence.constraint:  # One that has ended has none.
            self._masks.start(sequence, sequence.token_ids[-num_new_tokens:].tolist())


def _not_finite(position: int) -> Error:
    return Error(
        f"the logits for position {position} hold NaN or infinity: the model has such a weight, or "
        "its activations overflow; use another checkpoint"
    )
