"""The optimizer: its state, float16's loss scale, and the update, which clips the gradients or skips them."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.recovery.progress import Progress
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.settings.spec import OptimizationSpec
from ctrl_ft.training import in_place
from ctrl_ft.training.sums import filled
from ctrl_ft.training.update_rules import RULES

_CODES = "code_embedding"
_SCALE_GROWS_EVERY, _LARGEST_SCALE = 500, 2.0**24


class Counters(NamedTuple):
    """The part of `Progress` that an update needs from the one before, and so keeps on the device."""

    updates: tf.Variable
    good_streak: tf.Variable
    loss_scale: tf.Variable


class Optimizer:
    """Make it in the strategy's scope. It decides everything on the device, so Python never waits for an update."""

    def __init__(
        self,
        weights: Mapping[str, tf.Variable],
        spec: OptimizationSpec,
        seed: int,
        progress: Progress,
        scales_loss: bool,
        sharding: Sharding | None,
    ) -> None:
        self._sharding, self._columns = sharding, sharding.columns if sharding else {}
        self.weights, self._spec, self._seed, self._scales_loss = weights, spec, seed, scales_loss
        # The few rows of the new codes have far to go, and get Adam whatever the rest can afford.
        self._rules = {name: RULES["adamw" if name == _CODES else spec.optimizer] for name in weights}
        self.counters = Counters(*(filled([], getattr(progress, name)) for name in Counters._fields))
        self.state = {name: [self._start(name, shape) for _, shape in self._bands(name)] for name in weights}

    def _bands(self, name: str) -> list[tuple[int, tuple[int, ...]]]:
        rows, *others = self.weights[name].shape
        return in_place.bands((rows, self._columns[name]) if name in self._columns else (rows, *others))

    def has_sharded_state(self, name: str) -> bool:
        return name in self._columns and self._rules[name].is_elementwise

    def _start(self, name: str, band: tuple[int, ...]) -> list[tf.Variable]:
        shape = (band[0], self.weights[name].shape[1]) if self.has_sharded_state(name) else band
        return [filled(*slot) for slot in self._rules[name].start(shape)]

    @property
    def variables(self) -> list[tf.Variable]:
        return list(tf.nest.flatten([self.state, self.counters]))

    @property
    def loss_scale(self) -> tf.Variable | float:
        return self.counters.loss_scale if self._scales_loss else 1.0

    def update(
        self,
        sums: Mapping[str, tf.Tensor],
        factor: tf.Tensor,
        loss: tf.Tensor,
        has_targets: tf.Tensor,
        *rates: tf.Tensor,
    ) -> tf.Tensor:
        """Move the weights against `factor * sums`, at the rate of the weights and that of the codes.

        Nothing moves if there were no targets, or if something is not finite. Returns the gradients' norm.
        """
        spec, (rate, code_rate) = self._spec, rates
        norm = factor * self._norm(sums)
        if spec.clip_norm:
            factor *= spec.clip_norm / tf.maximum(norm, spec.clip_norm)
        is_finite = tf.math.is_finite(loss) & tf.math.is_finite(norm)
        is_taken = is_finite & has_targets
        move = in_place.Move(is_taken, factor, self._count(is_finite, is_taken))
        latest = norm  # A band is gathered once the one before it has been written.
        for name, weight in self.weights.items():
            decay = spec.weight_decay if weight.shape.rank == 2 and name != _CODES else 0.0
            seed = tf.constant(zlib.crc32(f"{self._seed} {name}".encode()), tf.uint32)
            how = self._rules[name], move, code_rate if name == _CODES else rate, decay, seed
            for (start, shape), state in zip(self._bands(name), self.state[name], strict=True):
                total, first_column = sums[name], None
                if self._sharding and name in self._columns:
                    first_column = self._sharding.first_column(shape[1])
                    if not self.has_sharded_state(name):
                        total = self._sharding.gather(total[start : start + shape[0]], shape[1], tf.identity(latest))
                in_place.update(weight, total, state, in_place.Band(tf.constant(start), shape, first_column), *how)
                latest = state[0]
        return norm

    def _norm(self, sums: Mapping[str, tf.Tensor]) -> tf.Tensor:
        squares = {name: in_place.squared_norm(sums[name]) for name in self.weights}
        if self._sharding and (shares := [squares.pop(name) for name in self.weights if name in self._columns]):
            squares["shards"] = self._sharding.total(tf.add_n(shares))
        return tf.sqrt(tf.add_n(list(squares.values())))

    def _count(self, is_finite: tf.Tensor, is_taken: tf.Tensor) -> tf.Tensor:
        """Count an update, and return its number. float16's loss scale halves on overflow, and grows back slowly."""
        updates, streak, scale = map(tf.convert_to_tensor, self.counters)
        updates, streak = updates + tf.cast(is_taken, tf.float32), streak + tf.cast(is_taken, tf.float32)
        if self._scales_loss:
            grown = tf.where(is_taken & (streak % _SCALE_GROWS_EVERY == 0), 2 * scale, scale)
            scale = tf.clip_by_value(tf.where(is_finite, grown, scale / 2), 1, _LARGEST_SCALE)
        for counter, value in zip(self.counters, (updates, tf.where(is_finite, streak, 0), scale), strict=True):
            counter.assign(value, read_value=False)
        return updates
