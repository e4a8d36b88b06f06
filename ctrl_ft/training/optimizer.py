"""The optimizer: its state, gradient clipping, float16's dynamic loss scale, and the update of every weight."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.recovery.progress import Progress
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.settings.spec import OptimizationSpec
from ctrl_ft.training import in_place
from ctrl_ft.training.update_rules import RULES

_CODE_EMBEDDING = "code_embedding"
_LOSS_SCALE_GROWTH_INTERVAL = 500  # The loss scale doubles after so many updates without an overflow.
_MAX_LOSS_SCALE = 2.0**24


class Counters(NamedTuple):
    """The fields of `Progress` that each update needs from the one before, and that therefore stay on the device."""

    updates: tf.Variable  # Those that were applied, and not skipped.
    good_streak: tf.Variable  # Updates since the last overflow.
    loss_scale: tf.Variable


class Optimizer:
    """Holds the optimizer state of the trained weights, and updates them from their accumulated gradients.

    Create it in the strategy's scope. It decides everything on the device, so Python never waits for an update.
    """

    def __init__(
        self,
        weights: Mapping[str, tf.Variable],
        spec: OptimizationSpec,
        seed: int,
        progress: Progress,
        scales_loss: bool,
        sharding: Sharding | None,
    ) -> None:
        self.weights = weights
        self._spec = spec
        self._seed = seed
        self._scales_loss = scales_loss
        self._sharding = sharding
        self._sharded_columns = sharding.columns if sharding else {}
        # The embeddings of new codes have far to go and are few, so they get AdamW whatever the rest can afford.
        self._rules = {name: RULES["adamw" if name == _CODE_EMBEDDING else spec.optimizer] for name in weights}
        self.counters = Counters(
            updates=in_place.filled_variable([], progress.updates),
            good_streak=in_place.filled_variable([], progress.good_streak),
            loss_scale=in_place.filled_variable([], progress.loss_scale),
        )
        self.state = {name: self._initial_state(name) for name in weights}

    @property
    def variables(self) -> list[tf.Variable]:
        return list(tf.nest.flatten([self.state, self.counters]))

    @property
    def loss_scale(self) -> tf.Variable | float:
        """What the loss is multiplied by before the backward pass, so that float16 gradients do not underflow."""
        return self.counters.loss_scale if self._scales_loss else 1.0

    def has_sharded_state(self, name: str) -> bool:
        """Whether each replica holds the optimizer state of only its own columns of this weight."""
        return name in self._sharded_columns and self._rules[name].is_elementwise

    def update(
        self,
        gradients: Mapping[str, tf.Tensor],
        to_mean: tf.Tensor,
        loss: tf.Tensor,
        has_targets: tf.Tensor,
        rate: tf.Tensor,
        code_rate: tf.Tensor,
    ) -> tf.Tensor:
        """Clip the gradients by their global norm, update the weights, and return the norm before clipping.

        `gradients` are accumulated totals, which the factor `to_mean` turns into means. `code_rate` is the learning
        rate of the codes' embeddings, and `rate` that of all else. The update is skipped if the batch had no targets,
        or if the loss or the norm is not finite.
        """
        norm = to_mean * self._global_norm(gradients)
        factor = to_mean
        if self._spec.clip_norm:
            factor *= self._spec.clip_norm / tf.maximum(norm, self._spec.clip_norm)

        is_finite = tf.math.is_finite(loss) & tf.math.is_finite(norm)
        is_applied = is_finite & has_targets
        count = self._advance_counters(is_finite, is_applied)
        scalars = in_place.UpdateScalars(is_applied, factor, count)

        last_written = norm
        for name in self.weights:
            weight_rate = code_rate if name == _CODE_EMBEDDING else rate
            last_written = self._update_weight(name, gradients[name], scalars, weight_rate, last_written)
        return norm

    def _update_weight(
        self, name: str, gradient: tf.Tensor, scalars: in_place.UpdateScalars, rate: tf.Tensor, last_written: tf.Tensor
    ) -> tf.Tensor:
        """Update one weight, a band of rows at a time, and return the optimizer state that was written last.

        Where a band's gradient has to be all-gathered, that waits for `last_written`, so that only one is held at once.
        """
        weight = self.weights[name]
        is_decayed = weight.shape.rank == 2 and name != _CODE_EMBEDDING
        decay = self._spec.weight_decay if is_decayed else 0.0
        rounding_seed = tf.constant(zlib.crc32(f"{self._seed} {name}".encode()), tf.uint32)

        for (first_row, shape), state in zip(self._bands(name), self.state[name], strict=True):
            total = gradient
            first_column = None
            if self._sharding and name in self._sharded_columns:
                rows, columns = shape
                first_column = self._sharding.first_column(columns)
                if not self.has_sharded_state(name):
                    shard = gradient[first_row : first_row + rows]
                    total = self._sharding.all_gather(shard, columns, after=tf.identity(last_written))
            band = in_place.Band(tf.constant(first_row), shape, first_column)
            in_place.update(weight, total, state, band, self._rules[name], scalars, rate, decay, rounding_seed)
            last_written = state[0]
        return last_written

    def _global_norm(self, gradients: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """The L2 norm of all the gradients together, including the shards that other replicas hold."""
        squares = {name: in_place.squared_norm(gradients[name]) for name in self.weights}
        terms = [square for name, square in squares.items() if name not in self._sharded_columns]
        of_shards = [square for name, square in squares.items() if name in self._sharded_columns]
        if self._sharding and of_shards:
            terms.append(self._sharding.all_reduce(tf.add_n(of_shards)))
        return tf.sqrt(tf.add_n(terms))

    def _advance_counters(self, is_finite: tf.Tensor, is_applied: tf.Tensor) -> tf.Tensor:
        """Count the update if it is applied, adjust the loss scale, and return the number of updates so far.

        The loss scale halves on an overflow, and doubles after a long streak without one.
        """
        updates, streak, scale = map(tf.convert_to_tensor, self.counters)
        updates += tf.cast(is_applied, tf.float32)
        streak += tf.cast(is_applied, tf.float32)
        if self._scales_loss:
            should_grow = is_applied & (streak % _LOSS_SCALE_GROWTH_INTERVAL == 0)
            scale_if_finite = tf.where(should_grow, 2 * scale, scale)
            scale = tf.where(is_finite, scale_if_finite, scale / 2)
            scale = tf.clip_by_value(scale, 1, _MAX_LOSS_SCALE)
        streak = tf.where(is_finite, streak, 0)

        self.counters.updates.assign(updates, read_value=False)
        self.counters.good_streak.assign(streak, read_value=False)
        self.counters.loss_scale.assign(scale, read_value=False)
        return updates

    def _bands(self, name: str) -> list[tuple[int, tuple[int, ...]]]:
        """The first row and the shape of each band of a weight. A sharded weight has the bands of its whole matrix."""
        shape = tuple(self.weights[name].shape)
        if name in self._sharded_columns:
            shape = (shape[0], self._sharded_columns[name])
        return in_place.bands(shape)

    def _initial_state(self, name: str) -> list[list[tf.Variable]]:
        """Create a weight's optimizer state: for each band of its rows, the slots that its update rule needs."""
        state = []
        for _, shape in self._bands(name):
            if self.has_sharded_state(name):
                shape = (shape[0], self.weights[name].shape[1])
            slots = self._rules[name].initial_state(shape)
            state.append([in_place.filled_variable(slot_shape, value) for slot_shape, value in slots])
        return state
