"""What a family has to say about itself."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture


@dataclass(frozen=True)
class Config:
    """A model's config.json."""

    model: str
    values: Mapping[str, Any]

    def without(self, what: str, is_there: object, nearest: str) -> None:
        if is_there:
            raise InputError(
                f"{self.model} has {what}, which ctrl-ft does not implement. The nearest that it takes is {nearest}."
            )

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config(self.model, {**defaults, **self.values})

    def with_section(self, key: str) -> "Config":
        """With the settings that are nested under `key` among the others."""
        if not isinstance(section := self.values.get(key) or {}, dict):
            raise InputError(f"{self.model} sets {key} to {section!r}, which ctrl-ft does not implement.")
        return Config(self.model, {**self.values, **section})

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.values.get(key) is None else self.values[key]
        if not isinstance(value, int | float) or value <= 0:
            raise InputError(f"{self.model} sets {key} to {value!r}, which is not above 0. Fix its config.json.")
        return value

    def numbers(self, key: str, count: int, at_least: bool = False) -> tuple[float, ...]:
        values = self.values.get(key)
        is_numbers = isinstance(values, list) and all(isinstance(value, int | float) for value in values)
        if not (values and is_numbers) or len(values) < count or (len(values) > count and not at_least):
            raise InputError(f"{self.model} sets {key} to what is not a list of {count} numbers. Fix its config.json.")
        return tuple(values[:count])

    def size(self, key: str, default: int) -> int:
        value = self.values.get(key)
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"{self.model} sets {key} to {value!r}, which is not a size. Fix its config.json.")
        return value or default

    def divisor(self, key: str, default: int, whole: int) -> int:
        if whole % (value := self.size(key, default)):
            raise InputError(f"{self.model} sets {key} to {value}, which does not divide {whole}. Fix its config.json.")
        return value

    def require(self, key: str, *implemented: Any) -> None:
        """Refuse a setting that would change the forward pass, unless it is absent or has one of these values."""
        if self.values.get(key, implemented[0]) not in implemented:
            raise InputError(f"{self.model} sets {key} to {self.values[key]!r}, which ctrl-ft does not implement.")


class Family(abc.ABC):
    name: str  # Its `model_type`.
    prefix: ClassVar[str]  # Of the tensors outside `lm_head`. Files of the bare model leave it out.
    block: ClassVar[str]  # Of the tensors of a block, before its number.
    names: ClassVar[Mapping[str, list[str]]]  # For each of our layers and tables, theirs that make it up when stacked.
    transposes_kernels: ClassVar[bool] = False
    ships_its_code: ClassVar[bool] = False  # Whether its configs name code of their own, which transformers has too.
    stores_scales_less_one: ClassVar[bool] = False  # Of the norms, but for that of the delta rule.
    first_text: ClassVar[str | None] = None  # What takes position 0, where the tokenizer's own choice is a bad one.
    gguf: ClassVar[str | None] = None  # Its architecture's name in llama.cpp, if we export to that.

    @abc.abstractmethod
    def read(self, config: Config) -> Architecture: ...

    @abc.abstractmethod
    def write(self, architecture: Architecture) -> dict[str, Any]:
        """The config that `read` turns into `architecture`."""

    @abc.abstractmethod
    def sized(self, vocabulary: int, context: int, layers: int, width: int, heads: int) -> Architecture:
        """A new model of this family."""

    def trained_context(self, config: Config) -> int | None:
        """Where that may be less than the config allows."""
        return None

    def their_names(self, name: str) -> list[str]:
        """The tensors that make up one of ours when stacked."""
        *path, leaf = name.split(".")
        if not path:
            return [key if key.startswith("lm_head") else self.prefix + key for key in self.names[leaf]]
        block = f"{self.block}{path[1]}." if path[0] == "blocks" else ""
        if block and len(path) == 2:  # A tensor that belongs to no layer of its own.
            return [self.prefix + block + key for key in self.names[leaf]]
        leaf = "bias" if leaf == "bias" else "weight"
        return [f"{self.prefix}{block}{layer}.{leaf}" for layer in self.names[path[-1]]]

    def split(self, name: str, tensor: np.ndarray, architecture: Architecture) -> dict[str, np.ndarray]:
        """One of our tensors as theirs, which may keep apart what we stack. They are not transposed."""
        keys = self.their_names(name)
        if len(keys) == 1:
            return {keys[0]: tensor.reshape(-1, 1, architecture.taps) if name.endswith(".taps") else tensor}
        _, block, layer, _ = name.split(".")
        ends = np.cumsum(architecture.outputs(architecture.blocks[int(block)])[layer])[:-1]
        return dict(zip(keys, np.split(tensor, ends), strict=True))

    def _is_less_one(self, name: str) -> bool:
        return self.stores_scales_less_one and name.endswith(".scale") and "delta_norm" not in name

    def from_theirs(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """Our weight `name`, from its family's tensors once they are stacked."""
        if self._is_less_one(name):
            return tensor.astype(np.float32) + 1
        if name.endswith(".taps"):
            return tensor.ravel()
        return tensor.T if self.transposes_kernels and name.endswith(".kernel") else tensor

    def to_theirs(self, name: str, tensor: np.ndarray) -> np.ndarray:
        if self._is_less_one(name):
            return np.asarray(tensor - 1)
        return tensor.T if self.transposes_kernels and name.endswith(".kernel") else tensor
