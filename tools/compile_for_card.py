"""Compile StableHLO for NVIDIA cards that are not here, and print the bytes that each program needs, as JSON.

    python tools/compile_for_card.py CAPABILITY FILE.mlir ...

tools/check_plan.py runs this in an environment of its own, with the packages of tools/compiler.txt. Beside each file it
writes the compiled program, as FILE.hlo.
"""

import json
import os
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"  # As ctrl-ft sets them.
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}

import numpy as np
from jax._src import compiler, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.experimental import topologies

# By compute capability: multiprocessors, their threads, and their shared memory in KiB.
GENERATIONS = {"7.0": (80, 2048, 96), "7.5": (40, 1024, 64), "8.0": (108, 2048, 163), "8.6": (48, 1536, 99)}
GENERATIONS |= {"8.9": (76, 1536, 99), "9.0": (132, 2048, 227)}


def description(capability: str) -> str:
    cores, threads, shared = GENERATIONS[capability]
    major, minor = capability.split(".")
    fields = {
        "core_count": cores,
        "fpus_per_core": 64 if float(capability) <= 8 else 128,
        "clock_rate_ghz": 1.5,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared << 10,
        "shared_memory_per_core": shared << 10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": 6 << 20,
        "memory_bandwidth": 10**12,
        "device_memory_size": 2
        ** 38,  # Ample, or XLA would recompute in order to fit, and hide a plan that is too large.
    }
    listed = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f"gpu_device_info {{ {listed} cuda_compute_capability {{ major: {major} minor: {minor} }} }} "
        'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "described"'
    )


def main() -> None:
    capability, *paths = sys.argv[1:]
    xla_bridge._discover_and_register_pjrt_plugins()
    topology = topologies.get_topology_desc("card", "cuda", target_config=description(capability), topology="1x1x1")
    devices = xla_client.DeviceList((topology.devices[0],))
    options = compiler.get_compile_options(1, 1, device_assignment=np.array([topology.devices[:1]]))
    for path in map(Path, paths):
        with mlir.make_ir_context():
            module = mlir.ir.Module.parse(path.read_text().replace("mhlo.copy", "stablehlo.convert"))
            program = topology.devices[0].client.compile(module, devices, options)
        path.with_suffix(".hlo").write_text(program.hlo_modules()[0].to_string())
        sizes = program.get_compiled_memory_stats()
        parts = "argument", "temp", "output", "alias"
        print(json.dumps({part: getattr(sizes, f"{part}_size_in_bytes") for part in parts}), flush=True)


if __name__ == "__main__":
    main()
