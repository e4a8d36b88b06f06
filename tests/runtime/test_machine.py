"""A script stands in for the driver's nvidia-smi, and a folder for the PCI bus."""

import os
from unittest import mock

import pytest
import tensorflow as tf

from ctrl_ft import api, devices
from ctrl_ft.runtime import machine, placement, strategies
from ctrl_ft.settings import config

CARDS = "0, GPU-aa11, Tesla V100-SXM2-16GB, 16384, 16000, 7.0\n1, GPU-bb22, NVIDIA A100, 40960, 100, 8.0"


@pytest.fixture
def make_machine(tmp_path, monkeypatch):
    def make(card=True, driver=True, visible=None, system="Linux", usable=False):
        (tmp_path / "pci" / "0").mkdir(parents=True)
        (tmp_path / "pci/0/vendor").write_text("0x10de\n" if card else "0x8086\n")
        (tmp_path / "pci/0/class").write_text("0x030200\n")
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{CARDS}'" if driver else "#!/bin/sh\nexit 9")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(machine, "_PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["card"] * usable)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return make


@pytest.mark.parametrize(
    ("state", "link", "fix"),
    [
        ({"card": False, "driver": False}, "no_card", "--gpus all"),
        ({"driver": False}, "no_driver", "Install the driver"),
        ({}, "no_cuda_libraries", "[gpu]"),
        ({"visible": "GPU-bb"}, "no_cuda_libraries", "[gpu]"),
        ({"visible": ""}, "hidden", "CUDA_VISIBLE_DEVICES"),
        ({"visible": "-1,0"}, "hidden", "CUDA_VISIBLE_DEVICES"),
        ({"system": "Windows"}, "native_windows", "WSL2"),
    ],
)
def test_the_missing_link_is_named_and_a_gpu_is_never_quietly_given_up(make_machine, state, link, fix):
    make_machine(**state)
    assert api.devices()["missing_link"] == link
    with pytest.raises(api.InputError) as refusal:
        placement.place(config.Hardware(device="gpu"))
    assert fix in str(refusal.value)


def test_cards_are_listed_with_free_memory_and_fast_precisions(make_machine, capsys):
    make_machine(usable=True, visible="1,0")
    assert devices.main([]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "GPU 0: NVIDIA A100, 0.1 of 42.9 GB free, fast in bfloat16, float16, float32",
        "GPU 1: Tesla V100-SXM2-16GB, 16.8 of 17.2 GB free, fast in float16, float32",
        "TensorFlow can use a GPU.",
    ]


@pytest.fixture
def card(make_machine, monkeypatch):
    """Stands in for TensorFlow's view of one card, and returns what was asked of it."""

    def make(capability):
        make_machine(usable=True, visible="1")
        configure = mock.Mock()
        monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
        monkeypatch.setattr(tf.config, "set_visible_devices", mock.Mock())
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["card"])
        monkeypatch.setattr(tf.config, "set_logical_device_configuration", configure)
        monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda device: None)
        monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"compute_capability": capability})
        return configure

    return make


def test_a_memory_limit_leaves_room_for_cuda_itself_and_the_plan_counts_it(card):
    configure = card((8, 0))
    plan = api.plan(model="scratch", memory_limit="4GB")
    (share,) = configure.call_args.args[1]
    assert 3e9 < share.memory_limit * 2**20 < 4e9 - 0.65e9
    assert plan["available_bytes"] == 4e9
    assert plan["parts"]["runtime"] >= 4e9 - share.memory_limit * 2**20
    with pytest.raises(api.InputError, match="CUDA itself"):
        api.plan(model="scratch", memory_limit="500MB")


def test_xlas_flags_are_added_once_and_the_users_own_win(card):
    card((8, 0))
    for _ in range(2):
        placement.place(config.Hardware(memory_limit="4GB"))
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_autotune_level=4 --xla_gpu_enable_triton_gemm=false"


@pytest.mark.parametrize(
    ("capability", "options", "flash"),
    [
        ((8, 6), {}, True),
        ((7, 5), {}, False),
        ((9, 0), {"precision": "float32"}, False),
        ((9, 0), {"deterministic": True}, False),
        ((9, 0), {"width": 24, "heads": 2}, False),
    ],
)
def test_flash_attention_is_planned_only_where_cudnn_has_it(card, capability, options, flash):
    card(capability)
    assert api.plan(model="scratch", memory_limit="4GB", **options)["settings"]["flash_attention"] is flash


def test_slurm_and_tf_config_give_the_size_of_the_cluster(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert strategies.cluster_size() == 3
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}')
    with pytest.raises(api.InputError, match="TF_CONFIG"):
        strategies.cluster_size()
