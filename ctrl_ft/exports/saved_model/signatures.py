"""The functions that a SavedModel offers: generate and score, on text or on ids, by the library's own engine."""

import functools
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.exports.saved_model import graph_generation
from ctrl_ft.exports.saved_model.graph_codes import GraphCodes
from ctrl_ft.exports.saved_model.graph_tokenizer import GraphTokenizer
from ctrl_ft.inference.engine import Engine
from ctrl_ft.settings import config

# The sampling settings that `generate` takes, one of each for the whole batch.
SCALARS = {
    "max_tokens": tf.int32,
    "top_k": tf.int32,
    "seed": tf.int32,
    "temperature": tf.float32,
    "top_p": tf.float32,
    "penalty": tf.float32,
    "guidance": tf.float32,
}
_DEFAULT_GUIDANCE = -1.0  # It stands for the distilled codes where there are some, and else for the model's default.

Outputs = dict[str, tf.Tensor]


class Names(NamedTuple):
    """The names of a SavedModel's signatures and of their tensors, which depend on whether it takes text or ids."""

    generate: str
    score: str
    prompt: str  # The first input of `generate`.
    text: str  # The output of `generate`, and the first input of `score`.


def names_for(on_text: bool) -> Names:
    if on_text:
        return Names("generate", "score", prompt="prompt", text="text")
    return Names("generate_ids", "score_ids", prompt="ids", text="ids")


class Signatures:
    """The methods that are traced into a SavedModel.

    Texts and control codes are `[batch]` strings. Ids are `[batch, length]`, padded with -1. The methods on text need a
    tokenizer that runs in a graph.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._source = engine.source
        self.codes = GraphCodes(engine.source.codes)
        self.defaults = vars(config.Sampling(seed=0)) | {"guidance": _DEFAULT_GUIDANCE}

    @functools.cached_property
    def tokenizer(self) -> GraphTokenizer:
        return GraphTokenizer(self._source.tokenizer)

    def generate(self, prompt: tf.Tensor, control_code: tf.Tensor, **scalars: tf.Tensor) -> Outputs:
        """Continue each prompt under its control code, and return the new text."""
        # Token healing: a final space is taken off the prompt, and the first new token must then begin with one.
        last_byte = tf.strings.substr("." + prompt, -1, 1)  # The dot gives an empty prompt a last byte too.
        is_healed = (last_byte == " ") & self._source.layout.heals
        spaces = tf.cast(is_healed, tf.int32)
        healed_prompt = tf.strings.substr(prompt, spaces * 0, tf.strings.length(prompt) - spaces)
        ids = self.tokenizer.encode(healed_prompt).to_tensor(-1)
        new = self._generate(ids, control_code, is_healed, scalars)
        text = self.tokenizer.decode(tf.ragged.boolean_mask(new, new >= 0), prompt)
        text = tf.where(is_healed, tf.strings.regex_replace(text, "^ ", ""), text)
        return {"text": tf.strings.regex_replace(text, r"\x{fffd}+$", "")}  # The last character may be unfinished.

    def generate_ids(self, ids: tf.Tensor, control_code: tf.Tensor, **scalars: tf.Tensor) -> Outputs:
        """Continue each row of ids under its control code, and return the new ids."""
        is_healed = tf.zeros_like(control_code, tf.bool)
        return {"ids": self._generate(ids, control_code, is_healed, scalars)}

    def score(self, text: tf.Tensor, control_code: tf.Tensor) -> Outputs:
        """The log probability of each text under its control code, and its number of tokens."""
        return self.score_ids(self.tokenizer.encode(text).to_tensor(-1), control_code)

    def score_ids(self, ids: tf.Tensor, control_code: tf.Tensor) -> Outputs:
        """The log probability of each row of ids under its control code, and its length. It sums window by window."""
        scorer = self._engine.scorer
        conditions = self._conditions(control_code, ids)
        texts = tf.ragged.boolean_mask(ids, ids >= 0)
        prefixes = self.codes.window(conditions, scorer.prefix(None))
        lengths = tf.cast(texts.row_lengths(), tf.int32)

        def has_more(offset: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            return offset < tf.reduce_max(lengths)

        def add_window(offset: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            windows = tf.concat([prefixes, texts[:, offset : offset + scorer.room]], 1)
            table = windows.to_tensor()
            text_starts = tf.cast(prefixes.row_lengths(), tf.int32)
            text_ends = tf.cast(windows.row_lengths(), tf.int32)
            return offset + scorer.room, totals + scorer.windows(table, text_starts, text_ends)

        start = (0, tf.zeros_like(lengths, tf.float32))
        shapes = (tf.TensorShape([]), tf.TensorShape([None]))
        _, totals = tf.while_loop(has_more, add_window, start, shapes, parallel_iterations=1)
        return {"log_probability": totals, "token_count": lengths}

    def _conditions(self, control_code: tf.Tensor, ids: tf.Tensor) -> tf.RaggedTensor:
        """Look up the codes that each row names, after checking that there is one `control_code` for each."""
        check = tf.Assert(tf.shape(ids)[0] == tf.size(control_code), ["Pass one control_code for each text."])
        with tf.control_dependencies([check]):
            return self.codes.find(tf.identity(control_code))

    def _generate(self, ids: tf.Tensor, control_code: tf.Tensor, is_healed: tf.Tensor, scalars: Outputs) -> tf.Tensor:
        conditions = self._conditions(self.codes.or_default(control_code), ids)
        batch = graph_generation.Batch(ids, control_code, conditions, is_healed)
        return graph_generation.generate(self._engine, self.codes, batch, scalars)
