"""The training step: sum gradients over micro-batches and replicas, take their norm, clip them, and update or skip.

It decides everything on the device, so Python can queue the next step without waiting for this one. The plan chooses
only where XLA's programs begin and end: around the whole step, around the gradients and the update, or around a block.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.data.windows import Batch
from ctrl_ft.model import flash
from ctrl_ft.model.loss import Tile, cross_entropy
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.runtime.graphs import compiled, fold, traced
from ctrl_ft.settings.spec import RunSpec
from ctrl_ft.training import in_place
from ctrl_ft.training.feed import Feeder
from ctrl_ft.training.optimizers import OPTIMIZERS
from ctrl_ft.training.plan import Plan
from ctrl_ft.training.progress import Progress
from ctrl_ft.training.recompute import recompute_blocks
from ctrl_ft.training.sums import HeldSums, Sums, filled

_CODES = "code_embedding"
_TALLY = "loss_and_tokens"  # Summed beside the gradients.
_SCALE_GROWS_EVERY, _LARGEST_SCALE = 500, 2.0**24


class Figures(NamedTuple):
    """Of one step, over the whole global batch."""

    loss: float
    tokens: float
    gradient_norm: float
    loss_scale: float


class Counters(NamedTuple):
    """The part of `Progress` that a step needs from the one before, and so keeps on the device."""

    updates: tf.Variable
    good_streak: tf.Variable
    loss_scale: tf.Variable


class Step:
    def __init__(self, model: Transformer, strategy: Any, spec: RunSpec, plan: Plan, progress: Progress) -> None:
        self._model, self._strategy, self._spec, self._plan = model, strategy, spec, plan
        if plan.flash_attention:
            for block in model.blocks:
                block.attention.kernel = flash.attend
        if plan.recompute:
            recompute_blocks(model, plan.keep_products)
        self._loss = functools.partial(cross_entropy, model.softmax, Tile(plan.loss_chunk, plan.vocabulary_slice))
        self._micro_batches = plan.micro_batches(spec.data.batch_size)
        self.feeder = Feeder(strategy, self._micro_batches, plan.micro_batch_size, spec.data.sequence_len)

        self.weights = {variable.name: variable.value for variable in model.trainable_variables}
        apart = (table.centre for table in (model.embedding, model.softmax) if table.trainable and table.holds_centred)
        self.centres = {
            centre.name: centre.value for centre in apart if centre is not None
        }  # Their matrices lack them.
        self._softmax_names = [name for name in (model.softmax.name, "softmax_bias") if name in self.weights]
        # The few rows of the new codes have far to go, and get Adam whatever the rest can afford.
        self._optimizers = {name: OPTIMIZERS["adamw" if name == _CODES else plan.optimizer] for name in self.weights}
        sum_type = tf.bfloat16 if plan.half_gradients else tf.float32
        self._sum_specs = {name: tf.TensorSpec(weight.shape, sum_type) for name, weight in self.weights.items()}
        self._sum_specs[_TALLY] = tf.TensorSpec([2])
        with strategy.scope():
            self._held = None if plan.is_one_program(spec.data.batch_size) else HeldSums(self._sum_specs)
            self.counters = Counters(*(filled([], getattr(progress, name)) for name in Counters._fields))
            self.state = {
                name: [
                    [filled(*slot) for slot in self._optimizers[name].start(shape)]
                    for _, shape in in_place.bands(tuple(weight.shape))
                ]
                for name, weight in self.weights.items()
            }
        self.calls = self._calls()
        self._validate = self._distributed(self._around_model(self._row_losses))

    def __call__(self, feed: Any) -> tf.Tensor:
        """Queue a step on what `feeder.send` gave, and return its `Figures` as a vector, which is not yet computed."""
        for call, written in self.calls:
            with in_place.writing(written):
                figures = call(feed)
        return figures[0]

    # What is computed.

    def _accumulate(self, sums: Sums, feed: tf.Tensor) -> None:
        """Add the gradients of one replica's micro-batches."""
        rows = self.feeder.unpack(feed).rows

        def micro_batch(index: tf.Tensor) -> tuple[()]:
            batch = Batch(*(field[index] for field in rows))
            with tf.GradientTape() as tape:
                hidden = self._model.hidden(batch.ids, batch.positions, batch.seeds)
            head = functools.partial(self._head, sums)
            d_hidden = (compiled(head) if self._plan.by_block else head)(hidden, batch.targets, batch.weights)
            for name, gradient in tape.gradient(hidden, self.weights, d_hidden).items():
                if isinstance(gradient, tf.IndexedSlices):
                    sums.add_rows(name, gradient.indices, gradient.values)
                elif gradient is not None:
                    sums.add(name, gradient)
            return ()

        fold(self._micro_batches, micro_batch)

    def _head(self, sums: Sums, hidden: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Add the loss and the softmax's gradients, and return the gradient of `hidden`."""
        totals = {name: tf.convert_to_tensor(sums.totals[name]) for name in self._softmax_names}
        losses, d_hidden, totals = self._loss(hidden, targets, weights * self._scale(), totals)
        for name, total in totals.items():
            sums.set(name, total)
        counted = tf.sign(weights)
        sums.add(_TALLY, tf.stack([tf.reduce_sum(losses * counted), tf.reduce_sum(counted)]))
        return d_hidden

    def _scale(self) -> tf.Tensor:
        """The count of real tokens is known only after the all-reduce, so until then the most possible stands in."""
        loss_scale = self.counters.loss_scale if self._model.precision == "float16" else 1.0
        return tf.divide(loss_scale, float(self._spec.data.batch_size * self._spec.data.sequence_len))

    def _update(self, sums: Sums, feed: tf.Tensor) -> tf.Tensor:
        """Move the weights, unless there was nothing to learn from or something is not finite."""
        optimization, (_, rate, code_rate) = self._spec.optimization, self.feeder.unpack(feed)
        summed_loss, tokens = tf.unstack(tf.convert_to_tensor(sums.totals[_TALLY]))
        loss, factor = summed_loss / tf.maximum(tokens, 1), 1 / (self._scale() * tf.maximum(tokens, 1))
        norm = factor * tf.sqrt(tf.add_n([in_place.squared_norm(sums.totals[name]) for name in self.weights]))
        if optimization.clip_norm:
            factor *= optimization.clip_norm / tf.maximum(norm, optimization.clip_norm)
        figures = tf.stack(Figures(loss, tokens, norm, tf.convert_to_tensor(self.counters.loss_scale)))

        is_finite = tf.math.is_finite(loss) & tf.math.is_finite(norm)
        is_taken = is_finite & (tokens > 0)
        move = in_place.Move(is_taken, factor, self._count(is_finite, is_taken))
        for name, weight in self.weights.items():
            decay = optimization.weight_decay if weight.shape.rank == 2 and name != _CODES else 0.0
            seed = tf.constant(zlib.crc32(f"{self._spec.data.seed} {name}".encode()), tf.uint32)
            rule = self._optimizers[name], move, code_rate if name == _CODES else rate, decay, seed
            for (start, shape), state in zip(in_place.bands(tuple(weight.shape)), self.state[name], strict=True):
                in_place.update(weight, sums.totals[name], state, tf.constant([start, 0][: len(shape)]), shape, *rule)
        return figures

    def _count(self, is_finite: tf.Tensor, is_taken: tf.Tensor) -> tf.Tensor:
        """Count an update, and return its number. float16's loss scale halves on overflow, and grows back slowly."""
        updates, streak, scale = map(tf.convert_to_tensor, self.counters)
        updates, streak = updates + tf.cast(is_taken, tf.float32), streak + tf.cast(is_taken, tf.float32)
        if self._model.precision == "float16":
            grown = tf.where(is_taken & (streak % _SCALE_GROWS_EVERY == 0), 2 * scale, scale)
            scale = tf.clip_by_value(tf.where(is_finite, grown, scale / 2), 1, _LARGEST_SCALE)
        for counter, value in zip(self.counters, (updates, tf.where(is_finite, streak, 0), scale), strict=True):
            counter.assign(value, read_value=False)
        return updates

    def _row_losses(self, feed: tf.Tensor) -> tf.Tensor:
        batch = Batch(*(field[0] for field in self.feeder.unpack(feed).rows))
        hidden = self._model.hidden(batch.ids, batch.positions)
        loss = compiled(lambda hidden, targets, weights: self._loss(hidden, targets, weights, {})[0])
        return tf.reduce_sum(loss(hidden, batch.targets, batch.weights) * batch.weights, 1)

    # How it is cut into programs.

    def _calls(self) -> list[tuple[Callable[[Any], Any], list[tf.Variable]]]:
        """The calls of a step, each with the variables that XLA writes in it."""
        updated, held = tf.nest.flatten([self.weights, self.state, self.counters]), self._held

        def whole(feed: tf.Tensor) -> tf.Tensor:
            sums = Sums(self._sum_specs)
            self._accumulate(sums, feed)
            return self._update(sums, feed)

        if held is None:
            return [(self._distributed(compiled(whole)), updated)]

        def accumulate(feed: tf.Tensor) -> None:
            self._around_weights(held.clear)()
            self._accumulate(held, feed)

        def reduce_and_update(feed: tf.Tensor) -> tf.Tensor:
            if self._plan.replicas > 1:
                held.all_reduce()
            return self._around_weights(functools.partial(self._update, held))(feed)

        # Block by block, plain ops add the blocks' own gradients, and they leave a variable whole if they fail.
        summed = [total for name, total in held.totals.items() if not (self._plan.by_block and "blocks" in name)]
        return [
            (self._distributed(self._around_model(accumulate)), summed),
            (self._distributed(reduce_and_update), updated),
        ]

    def _around_model(self, function: Callable[..., Any]) -> Any:
        return function if self._plan.by_block else compiled(function)

    def _around_weights(self, function: Callable[..., Any]) -> Any:
        """Where memory is short on a CPU, a program for each band needs less scratch than one for all."""
        return function if self._plan.by_block and self._plan.placement.kind == "CPU" else compiled(function)

    def _distributed(self, function: Callable[[tf.Tensor], Any]) -> Any:
        strategy = self._strategy
        # strategy.run fails when it is handed a compiled function directly.
        return traced(lambda feed: strategy.experimental_local_results(strategy.run(lambda own: function(own), [feed])))

    def validate(self, rows: Sequence[Batch]) -> np.ndarray:
        """Each row's summed loss. It runs in the micro-batches of training, so it needs no more memory."""
        size = self.feeder.capacity // self._micro_batches
        groups = (self.feeder.send(rows[start : start + size]) for start in range(0, len(rows), size))
        return np.concatenate([losses for feed in groups for losses in self._validate(feed)])[: len(rows)]

    def release(self) -> None:
        """Free the model and all that goes with it. Nothing here can be used afterwards."""
        own = [self.state, self.counters, self._held.totals if self._held else []]
        in_place.release(self._strategy, [weight.value for weight in self._model.weights] + tf.nest.flatten(own))
