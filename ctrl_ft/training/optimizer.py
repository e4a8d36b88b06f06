"""The optimizer: its state, float16's loss scale, and the update, which clips the gradients or skips them."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.recovery.progress import Progress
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
    ) -> None:
        self.weights, self._spec, self._seed, self._scales_loss = weights, spec, seed, scales_loss
        # The few rows of the new codes have far to go, and get Adam whatever the rest can afford.
        self._rules = {name: RULES["adamw" if name == _CODES else spec.optimizer] for name in weights}
        self.counters = Counters(*(filled([], getattr(progress, name)) for name in Counters._fields))
        self.state = {
            name: [
                [filled(*slot) for slot in self._rules[name].start(shape)]
                for _, shape in in_place.bands(tuple(weight.shape))
            ]
            for name, weight in weights.items()
        }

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
        norm = factor * tf.sqrt(tf.add_n([in_place.squared_norm(sums[name]) for name in self.weights]))
        if spec.clip_norm:
            factor *= spec.clip_norm / tf.maximum(norm, spec.clip_norm)
        is_finite = tf.math.is_finite(loss) & tf.math.is_finite(norm)
        is_taken = is_finite & has_targets
        move = in_place.Move(is_taken, factor, self._count(is_finite, is_taken))
        for name, weight in self.weights.items():
            decay = spec.weight_decay if weight.shape.rank == 2 and name != _CODES else 0.0
            seed = tf.constant(zlib.crc32(f"{self._seed} {name}".encode()), tf.uint32)
            how = self._rules[name], move, code_rate if name == _CODES else rate, decay, seed
            for (start, shape), state in zip(in_place.bands(tuple(weight.shape)), self.state[name], strict=True):
                in_place.update(weight, sums[name], state, tf.constant([start, 0][: len(shape)]), shape, *how)
        return norm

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
