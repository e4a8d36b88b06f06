"""Gather several folders of records, and the original scripts' `.tfrecords` files, into one folder."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ctrl_ft.data.records import details
from ctrl_ft.data.records.split import Splitter
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Record, Records
from ctrl_ft.data.records.writer import Writer, writing
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.tokenizers.base import Ids, Tokenizer


def _original_windows(path: Path, tokenizer: Tokenizer) -> Iterator[tuple[int, Ids]]:
    """Yield the code's token id and the text's tokens for each example in a file of the original scripts.

    An example's `input` is the code, and then its `output` without the last token.
    """
    tf = import_tensorflow()
    from google.protobuf.message import DecodeError

    number = 0
    try:
        for number, data in enumerate(tf.data.TFRecordDataset([str(path)]).as_numpy_iterator(), 1):
            feature = tf.train.Example.FromString(data).features.feature
            inputs = np.array(feature["input"].int64_list.value)
            outputs = np.array(feature["output"].int64_list.value)
            if not len(inputs) or len(inputs) != len(outputs) or (inputs[1:] != outputs[:-1]).any():
                raise InputError(
                    f"{path}, record {number}, is not in the layout of the original make_tf_records.py. "
                    "If build_records wrote it, pass its folder."
                )
            ids = np.append(inputs, outputs)
            if tokenizer.kind != "ctrl" or ids.min() < 0 or ids.max() >= len(tokenizer):
                raise InputError(f"{path} was made with another tokenizer than the model's. Use a CTRL model.")
            yield int(inputs[0]), outputs.astype(np.int32)
    except (tf.errors.OpError, DecodeError):
        raise InputError(f"{path} is cut off or damaged after record {number}. Make or copy it again.") from None
    if not number:
        raise InputError(f"{path} is empty. Make it again from a longer text, or leave it out.")


def _add_original(writer: Writer, path: Path, tokenizer: Tokenizer, splitter: Splitter, lengths: list[int]) -> None:
    """Add a file of the original scripts, and append each length of record that is new to `lengths`."""
    for token, tokens in _original_windows(path, tokenizer):
        code = tokenizer.pieces[token]
        split = splitter.side([code], hash(tuple(tokens.tolist())), len(tokens))
        writer.add(split, Record((code,), tokens))
        writer.counts[code].documents += 1
        writer.counts[code].token = token
        if len(tokens) not in lengths:
            lengths.append(len(tokens))


def _add_folder(writer: Writer, part: Records) -> None:
    """Add a folder's records, each in the split that it was in, and the counts that records alone do not give."""
    writer.taught |= part.taught
    writer.number_columns.update(name for name, column in part.columns.items() if column.span)
    for split in (TRAIN, VALIDATION):
        for record in part.each(split):
            keys = tuple(part.keys[code] for code in record.codes)
            writer.add(split, record._replace(codes=keys))
    for code, counts in part.streams.items():
        total = writer.counts[part.keys[code]]
        total.documents += counts.documents
        total.unknown_tokens += counts.unknown_tokens
        total.duplicates += counts.duplicates
        total.token = counts.token


def gather(paths: Sequence[Path], tokenizer: Tokenizer, model: str, fraction: float, output: Path) -> Records:
    """Merge folders of records and `.tfrecords` files into a new folder, holding out `fraction` of each such file.

    If one of the folders withholds rare names, those of all the text are withheld.
    """
    folders = {path: Records(path) for path in paths if not path.is_file()}
    layouts = {tuple(part.columns) for part in folders.values() if part.columns}
    if len(layouts) > 1:
        raise InputError(
            f"These records have different columns of codes. Build them with the same {flag('code_column')}."
        )
    columns = layouts.pop() if layouts else ("code",)
    has_stand_ins = all(path in folders and folders[path].manifest.get("has_stand_ins") for path in paths)
    lengths: list[int] = []  # It is filled below, before the manifest is written.
    notes = {"model": model, "original_lengths": lengths, "has_stand_ins": has_stand_ins}
    with (
        writing(output, tokenizer, columns, **notes) as writer,
        contextlib.closing(Splitter(fraction)) as splitter,
    ):
        for path in paths:
            if path.is_file():
                _add_original(writer, path, tokenizer, splitter, lengths)
            else:
                folders[path].require_tokenizer(tokenizer, model)
                _add_folder(writer, folders[path])
        writer.lexicon = details.joint_lexicon(list(folders.values()), tokenizer)
        writer.require_training_text()
    return Records(output)
