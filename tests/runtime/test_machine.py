"""A script stands in for the driver's nvidia-smi, and a folder for the PCI bus."""

import pytest
import tensorflow as tf

from ctrl_ft import api, devices
from ctrl_ft.runtime import machine, placement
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


def test_slurm_and_tf_config_give_the_size_of_the_cluster(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert placement.cluster_size() == 3
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}')
    with pytest.raises(api.InputError, match="TF_CONFIG"):
        placement.cluster_size()
