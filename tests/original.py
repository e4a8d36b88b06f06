"""Write a checkpoint with the names that the original CTRL's layers gave their variables."""

import collections

import numpy as np
import tensorflow as tf


def save_checkpoint(model, folder, slots=False):
    made, weights = collections.Counter(), model.weights
    tensors = {"w": weights["embedding"], "b": weights["softmax_bias"]}

    def new(kind):
        made[kind] += 1
        return kind if made[kind] == 1 else f"{kind}_{made[kind] - 1}"

    def dense(scope, ours, parts=1):
        for kernel, bias in zip(
            *(np.split(weights[f"{ours}.{leaf}"], parts) for leaf in ("kernel", "bias")), strict=True
        ):
            name = f"{scope}/{new('dense')}"
            tensors.update({f"{name}/kernel": kernel.T, f"{name}/bias": bias})

    def norm(scope, ours):
        name = f"{scope}/{new('layer_normalization')}"
        tensors.update({f"{name}/gamma": weights[f"{ours}.scale"], f"{name}/beta": weights[f"{ours}.bias"]})

    for block in (f"blocks.{index}" for index in range(model.architecture.layers)):
        layer = f"encoder/{new('encoder_layer')}"
        attention, ffn = f"{layer}/{new('multi_head_attention')}", f"{layer}/{new('sequential')}"
        dense(attention, f"{block}.qkv", parts=3)
        dense(attention, f"{block}.out")
        dense(ffn, f"{block}.up")
        dense(ffn, f"{block}.down")
        norm(layer, f"{block}.attention_norm")
        norm(layer, f"{block}.mlp_norm")
    norm("encoder", "final_norm")
    if slots:
        tensors |= {f"{name}/Adagrad": np.ones_like(tensor) for name, tensor in tensors.items()} | {
            "global_step": np.int64(413000)
        }

    folder.mkdir()
    prefix = folder / "model.ckpt-413000"
    values = list(map(tf.constant, tensors.values()))
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=list(tensors), shape_and_slices=[""] * len(values), tensors=values
    )
    return prefix
