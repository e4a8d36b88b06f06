"""Carry the keys of a base's config.json through to its exports. Other runtimes read keys that we do not."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

# These describe the base's files, or parts of it that an export lacks, such as Qwen3.5's multi-token prediction.
_NOT_KEPT = re.compile(
    r"_.*|mtp_.*|auto_map|(torch_)?dtype|transformers_version|quantization(_config)?|nested_in|ctrl_ft|control_codes"
)
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")


def _has_absolute_path(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_absolute_path(list(value.values()))
    if isinstance(value, list):
        return any(map(_has_absolute_path, value))
    return isinstance(value, str) and (PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute())


def kept(config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a base's config that stay true of a tuned model, and that hold no absolute path."""
    return {key: value for key, value in config.items() if not (_NOT_KEPT.fullmatch(key) or _has_absolute_path(value))}


def _is_one_rope(section: Any) -> bool:
    """Whether a config's entry holds one set of RoPE settings, and not a set for each kind of block."""
    return isinstance(section, dict) and ("rope_type" in section or "type" in section)


def under(written: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """An export's config: the `written` entries, and those of the `base` that they do not replace."""
    config = {**base, **written}
    # transformers 4 and 5 name the RoPE settings differently, and the base may have either name. Both must agree.
    for section in _ROPE_SECTIONS:
        stated = written.get(section) or written.get("rope_scaling")
        if _is_one_rope(base.get(section)) and _is_one_rope(stated):
            config[section] = base[section] | stated
    return config
