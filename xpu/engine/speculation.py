"""Drafts: guesses at a sequence's next tokens, which one step checks together.

They come from the text itself, or from a draft model. A drafted token is kept only if the target
samples that very token there, so drafts change no bit.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from xpu.engine.config import MAX_DRAFT_LENGTH, EngineConfig
from xpu.engine.draft_lengths import Chances, DraftLengths
from xpu.engine.draft_model import MAX_CHUNK_TOKENS, DraftModel, Shadow
from xpu.engine.kv_cache import PAGE_SIZE
from xpu.engine.masks import MaskFinder, allows
from xpu.engine.prompt_lookup import PromptLookup
from xpu.engine.scheduler import Chunk, Draft, Step
from xpu.engine.sequence import Constraint, Sequence
from xpu.engine.step_costs import Load, StepCosts

MAX_SEQS = 16  # With more, a step has little time to spare, and no draft is even looked up.

_GUESS_STEPS = 1, 2, 3, 5  # further steps of the draft model that are weighed
_NEAR_TOKENS = MAX_CHUNK_TOKENS // MAX_SEQS  # A shadow this near catches up as it guesses.
_HORIZON = 256  # A text is taken to go on for so many tokens, or for as many as it has.

# A draft model that does not pay still guesses now and then, to see if that has changed. Each step
# that waits for such a trial saves up a little time for it, in units of a step.
_ALLOWANCE_PER_STEP = 0.01
_MAX_DEBT = 2  # A trial that had to compile a kernel should not be the last for a long time.

_SECONDS_FOR_MASKS = 0.01
_TOKENS_AFTER_SLOW_MASK = 64  # that get no drafts


@dataclass
class _Growing:
    """A draft that is being made."""

    token_ids: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)  # after each token, as far as they are known
    constraint: Constraint | None = None  # a copy of the sequence's, which has come that far

    def cut(self, length: int) -> None:
        del self.token_ids[length:], self.chances[length:], self.masks[length:]


class _Plan(NamedTuple):
    lengths: DraftLengths
    drafts: dict[Sequence, _Growing]  # from the texts themselves
    speed: float  # that the step is expected to reach
    shadows: list[Shadow]  # that are to guess
    trial_cost: float = 0  # if they only guess to measure their acceptance


class Drafter:
    def __init__(
        self, config: EngineConfig, masks: MaskFinder, model: DraftModel | None, has_states: bool
    ) -> None:
        self.model = model
        self.costs = StepCosts(config)
        self._config = config
        self._masks = masks
        self._has_states = has_states
        self._lookups: dict[Sequence, PromptLookup] = {}
        self._resumes_at: dict[Sequence, int] = {}  # the length of a text whose masks were slow
        self._allowance = 0.0
        self._model_seconds = 0.0  # in this step

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        self._resumes_at.pop(sequence, None)
        if self.model:
            self.model.forget(sequence)

    def expects_drafts(self, running: Collection[Sequence]) -> bool:
        """Whether the next step is likely to have drafts, if no token is pending by then."""
        if not self._has_room(running):
            return False
        if any(sequence.num_computed != sequence.num_tokens - 1 for sequence in running):
            return False
        plan = self._plan(running)
        return plan is not None and (bool(plan.shadows) or plan.speed > len(running))

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, Draft]:
        """For a step that would decode these: the drafts that are likely to save time, if any."""
        if not self._has_room(sequences):
            return {}
        if any(sequence.pending_row is not None for sequence in sequences):
            return {}
        plan = self._plan(sequences)
        if plan is None:
            return {}
        if plan.shadows:
            self._guess(plan)
        if plan.trial_cost:
            self._pay_for_trial(plan)
        drafts = plan.drafts
        lengths = plan.lengths.choose(_chances_of(drafts), plan.speed)
        for sequence, draft in drafts.items():
            draft.cut(lengths[sequence])
        self._find_masks(drafts)
        return {
            sequence: Draft(tuple(draft.token_ids), tuple(draft.masks))
            for sequence, draft in drafts.items()
            if draft.token_ids
        }

    def propose_ahead(self, step: Step) -> list[Chunk]:
        """The next step's chunks, if this step's drafts are right and so is one more guess.

        It gives none unless the texts themselves have a guess for every sequence.
        """
        sequences = step.sequences()
        load = Load.of(sequences, self._config)
        if self.model or self._has_states or load.has_masks or self.costs.needs_unit(load):
            return []
        guesses, chances = {}, {}
        for sequence, _, end, draft, *_ in step.prefills:
            lookup = self._lookup_of(sequence)
            if not lookup.has_guess or end + 1 >= sequence.max_length:
                return []
            length = _room_after(sequence, end + 1)
            guesses[sequence] = lookup.draft(len(draft) + 1 + length)[len(draft) :]
            chances[sequence] = lookup.chances(length)
        options = DraftLengths(self._config, self.costs, load, len(sequences), has_states=False)
        lengths = options.choose(chances, options.best_speed(chances))
        chunks = []
        for sequence, _, end, draft, *_ in step.prefills:
            first, *rest = guesses[sequence][: 1 + lengths[sequence]]
            assumed = (*draft, first)
            chunks.append(Chunk(sequence, end, end + 1 + len(rest), tuple(rest), (), assumed))
        return chunks if lengths else []

    def load_of(self, step: Step) -> Load | None:
        """Ask before the step runs. It is None for a step that says nothing about drafts."""
        if step.prefills and not step.has_drafts:
            return None
        sequences = step.sequences()
        return Load.of(sequences, self._config) if self._has_room(sequences) else None

    def record(self, step: Step, load: Load, seconds: float | None) -> None:
        """After each step that has a load, with its time if that can be trusted."""
        self.costs.count_step()
        model_seconds, self._model_seconds = self._model_seconds, 0
        if seconds is None:
            return
        if step.has_drafts:
            num_tokens = sum(chunk.end - chunk.start for chunk in step.prefills)
            num_rows = self._config.padded_draft_tokens(num_tokens)
            self.costs.record("check", load, seconds - model_seconds, num_rows)
        else:
            self.costs.record_decodes(load, seconds - model_seconds)

    def _has_room(self, sequences: Collection[Sequence]) -> bool:
        config = self._config
        max_seqs = min(MAX_SEQS, config.max_num_prefills, config.max_draft_tokens - 1)
        return 0 < len(sequences) <= max_seqs

    def _plan(self, sequences: Collection[Sequence]) -> _Plan | None:
        """Where this step's drafts come from. It runs nothing on the device."""
        able = [sequence for sequence in sequences if self._max_length(sequence)]
        drafts = self._look_up(able)
        if not (drafts or self.model):
            return None
        load = Load.of(sequences, self._config)
        if self.costs.needs_unit(load):
            return None
        lengths = DraftLengths(self._config, self.costs, load, len(sequences), self._has_states)
        plan = _Plan(lengths, drafts, lengths.best_speed(_chances_of(drafts)), [])
        if self.model is None:
            return plan

        shadows = []
        for shadow in filter(None, map(self.model.follow, able)):
            looked_up = drafts[shadow.target].chances[0] if shadow.target in drafts else 0
            if not looked_up or looked_up < shadow.acceptance.rate - lengths.guess_cost:
                shadows.append(shadow)
        if not shadows:
            return plan
        return self._with_shadows(plan, shadows) or self._with_trial(plan, shadows)

    def _lookup_of(self, sequence: Sequence) -> PromptLookup:
        if sequence not in self._lookups:
            self._lookups[sequence] = PromptLookup(sequence.token_ids)
        lookup = self._lookups[sequence]
        lookup.catch_up()
        return lookup

    def _look_up(self, sequences: list[Sequence]) -> dict[Sequence, _Growing]:
        drafts = {}
        for sequence in sequences:
            lookup = self._lookup_of(sequence)
            if lookup.has_guess:
                length = self._max_length(sequence)
                token_ids = lookup.draft(length)
                if sequence.mask is None or allows(sequence.mask, token_ids[0]):
                    drafts[sequence] = _Growing(token_ids, lookup.chances(length))
        return drafts

    def _with_shadows(self, plan: _Plan, shadows: list[Shadow]) -> _Plan | None:
        """With those that save more time in the rest of their text than they take to catch up."""
        lengths = plan.lengths
        chances = _chances_of(plan.drafts)
        for shadow in shadows:
            chances[shadow.target] = []
        speed = max(
            lengths.best_speed(self._extended(chances, shadows, count), count)
            for count in _GUESS_STEPS
        )
        saved_per_token = (1 - plan.speed / speed) / lengths.num_seqs
        read_cost = self.costs.of("read", lengths.load)
        worthwhile = [
            shadow
            for shadow in shadows
            if saved_per_token * _tokens_to_come(shadow.target) > read_cost * shadow.num_behind
        ]
        if len(worthwhile) == len(shadows):
            return plan._replace(speed=speed, shadows=shadows)
        return self._with_shadows(plan, worthwhile) if worthwhile else None

    def _with_trial(self, plan: _Plan, shadows: list[Shadow]) -> _Plan:
        shadow = min(shadows, key=lambda each: each.num_behind)
        cost = self.costs.of("read", plan.lengths.load) * shadow.num_behind
        cost += plan.lengths.guess_cost + self._config.draft_step_cost
        if cost > self._allowance:
            self._allowance += _ALLOWANCE_PER_STEP
            return plan
        return plan._replace(shadows=[shadow], trial_cost=cost)

    def _pay_for_trial(self, plan: _Plan) -> None:
        """It often takes longer than expected, as when it has a new shape to plan."""
        measured = self.costs.in_units(plan.lengths.load, self._model_seconds)
        self._allowance = max(self._allowance - max(plan.trial_cost, measured), -_MAX_DEBT)

    def _extended(self, chances: Chances, shadows: list[Shadow], count: int) -> Chances:
        """As they are expected to be after so many more guesses."""
        extended = dict(chances)
        for shadow in shadows:
            known = chances[shadow.target]
            last = known[-1] if known else 1
            room = self._max_length(shadow.target) - len(known)
            more = [last * shadow.acceptance.rate**k for k in range(1, min(count, room) + 1)]
            extended[shadow.target] = known + more
        return extended

    def _guess(self, plan: _Plan) -> None:
        """Put the draft model's guesses into the plan's drafts, for as long as another one pays."""
        model, drafts, load = self.model, plan.drafts, plan.lengths.load
        assert model is not None
        far = next((shadow for shadow in plan.shadows if shadow.num_behind > _NEAR_TOKENS), None)
        if far:
            with self._timing_model(load):
                model.catch_up(far)
        near = [each for each in plan.shadows if each.has_started]
        near = [each for each in near if each.num_behind <= _NEAR_TOKENS]
        with self._timing_model(load):
            guessed = model.guess_first(near)
        for shadow in guessed:
            drafts[shadow.target] = _Growing()
            _add_guess(drafts[shadow.target], shadow)
        with model.guessing(guessed) as shadows:
            while masks := self._masks_to_go_on(plan, shadows):
                with self._timing_model(load):
                    shadows = model.guess_next(masks)
                for shadow in shadows:
                    _add_guess(drafts[shadow.target], shadow)

    def _masks_to_go_on(self, plan: _Plan, shadows: list[Shadow]) -> dict[Shadow, bytes | None]:
        """For those that are to guess again."""
        assert self.model is not None
        drafts, lengths = plan.drafts, plan.lengths
        shadows = [
            shadow
            for shadow in shadows
            if len(shadow.guesses) < self._max_length(shadow.target)
            and self.model.can_go_on(shadow)
        ]
        chances = _chances_of(drafts)
        gain = lengths.best_gain(chances, plan.speed)
        if not any(
            lengths.best_gain(self._extended(chances, shadows, count), plan.speed, count) > gain
            for count in _GUESS_STEPS
        ):
            return {}
        self._find_masks({shadow.target: drafts[shadow.target] for shadow in shadows})
        masks: dict[Shadow, bytes | None] = {}
        for shadow in shadows:
            draft = drafts[shadow.target]
            if len(draft.token_ids) == len(shadow.guesses):
                masks[shadow] = draft.masks[-1] if draft.masks else None
        return masks

    @contextmanager
    def _timing_model(self, load: Load) -> Iterator[None]:
        assert self.model is not None
        runner = self.model.runner
        num_planned, num_tokens, start = runner.num_planned, runner.num_tokens, time.perf_counter()
        yield
        seconds, num_tokens = time.perf_counter() - start, runner.num_tokens - num_tokens
        self._model_seconds += seconds
        if num_tokens and runner.num_planned == num_planned:
            if num_tokens >= _NEAR_TOKENS:
                self.costs.record("read", load, seconds / num_tokens)
            elif num_tokens <= 2 * load.num_seqs:  # A longer chunk is partly a read.
                self.costs.record("guess", load, seconds)

    def _find_masks(self, drafts: dict[Sequence, _Growing]) -> None:
        """Under a grammar, a draft ends before a token that is not allowed, or gets no mask."""
        timeout = _SECONDS_FOR_MASKS if self._config.measures_steps else None
        while True:
            wanted = {}
            for sequence, draft in drafts.items():
                if sequence.constraint and len(draft.masks) < len(draft.token_ids):
                    draft.constraint = draft.constraint or sequence.constraint.copy()
                    wanted[sequence] = draft.constraint, draft.token_ids[len(draft.masks)]
            if not wanted:
                return
            found = self._masks.look_ahead(wanted, timeout)
            for sequence in wanted:
                draft, mask = drafts[sequence], found.get(sequence)
                if mask:
                    draft.masks.append(mask)
                    continue
                draft.cut(len(draft.masks))
                if sequence not in found:
                    self._resumes_at[sequence] = sequence.num_tokens + _TOKENS_AFTER_SLOW_MASK

    def _max_length(self, sequence: Sequence) -> int:
        num_tokens = sequence.num_tokens
        if num_tokens < self._resumes_at.get(sequence, 0):
            return 0
        return _room_after(sequence, num_tokens)


def _room_after(sequence: Sequence, num_tokens: int) -> int:
    """A draft stays in the page of the token before it, so it never needs one or gives one back."""
    room = min(MAX_DRAFT_LENGTH, -num_tokens % PAGE_SIZE, sequence.max_length - num_tokens - 1)
    return max(room, 0)


def _chances_of(drafts: dict[Sequence, _Growing]) -> dict[Sequence, list[float]]:
    return {sequence: draft.chances for sequence, draft in drafts.items()}


def _add_guess(draft: _Growing, shadow: Shadow) -> None:
    token_id, logprob = shadow.guesses[-1]
    before = draft.chances[-1] if draft.chances else 1
    draft.token_ids.append(token_id)
    draft.chances.append(before * shadow.acceptance.rate_at(logprob))


def _tokens_to_come(sequence: Sequence) -> int:
    num_written = sequence.num_tokens - sequence.prompt_length
    return min(max(num_written, _HORIZON), sequence.max_length - sequence.num_tokens)
