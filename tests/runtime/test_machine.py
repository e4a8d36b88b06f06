"""Mocks of the driver's library and for TensorFlow's view of the cards, and a folder for the PCI bus."""

import os
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import tensorflow as tf

from ctrl_ft import api, devices
from ctrl_ft.runtime import machine, placement, process
from ctrl_ft.settings import config


def card_of(uuid, name, total, free, capability, instances=()):
    memory = total and SimpleNamespace(total=total << 20, free=free << 20)
    return SimpleNamespace(uuid=uuid, name=name, memory=memory, capability=capability, instances=instances)


V100 = card_of("GPU-aa11", "Tesla V100-SXM2-16GB", 16384, 16000, (7, 0))
A100 = card_of("GPU-bb22", "NVIDIA A100", 40960, 100, (8, 0))


def supported(value):
    if not value:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


@pytest.fixture
def make_machine(tmp_path, monkeypatch):
    def make(card=True, driver=(V100, A100), visible=None, system="Linux", usable=()):
        """`usable` are the cards that TensorFlow lists. Returns what is then asked of it."""
        (tmp_path / "pci" / "0").mkdir(parents=True)
        (tmp_path / "pci/0/vendor").write_text("0x10de\n" if card else "0x8086\n")
        (tmp_path / "pci/0/class").write_text("0x030200\n")
        monkeypatch.setattr(machine, "_PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr("platform.system", lambda: system)
        for name, function in {
            "Init": lambda: supported(driver),
            "Shutdown": lambda: None,
            "DeviceGetCount": lambda: len(driver),
            "DeviceGetHandleByIndex": lambda index: driver[index],
            "DeviceGetCudaComputeCapability": lambda handle: handle.capability,
            "DeviceGetMaxMigDeviceCount": lambda handle: supported(len(handle.instances)),
            "DeviceGetMigDeviceHandleByIndex": lambda handle, slot: supported(handle.instances[slot]),
            "DeviceGetMemoryInfo": lambda handle: supported(handle.memory),
            "DeviceGetUUID": lambda handle: handle.uuid,
            "DeviceGetName": lambda handle: handle.name,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

        asked, by_uuid = mock.Mock(), {own.uuid: own for own in usable}
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: list(by_uuid) if kind == "GPU" else [kind])
        monkeypatch.setattr(tf.config, "set_visible_devices", asked.show)
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: asked.show.call_args.args[0])
        monkeypatch.setattr(tf.config, "set_logical_device_configuration", asked.limit)
        monkeypatch.setattr(tf.config.experimental, "set_memory_growth", asked.grow)
        monkeypatch.setattr(
            tf.config.experimental,
            "get_device_details",
            lambda uuid: {"device_name": by_uuid[uuid].name, "compute_capability": by_uuid[uuid].capability},
        )
        monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return asked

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
        ({"system": "Darwin", "card": False, "driver": False}, "mac", "A Mac has no CUDA"),
    ],
)
def test_the_missing_link_is_named_and_a_gpu_is_never_quietly_given_up(make_machine, state, link, fix):
    make_machine(**state)
    assert api.devices()["missing_link"] == link
    with pytest.raises(api.InputError) as refusal:
        placement.place(config.Hardware(device="gpu"))
    assert fix in str(refusal.value)


def test_cards_are_listed_with_free_memory_and_fast_precisions(make_machine, capsys):
    make_machine(usable=[A100, V100], visible="1,0")
    assert devices.main([]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "GPU 0: NVIDIA A100, 0.1 of 42.9 GB free, fast in bfloat16, float16, float32",
        "GPU 1: Tesla V100-SXM2-16GB, 16.8 of 17.2 GB free, fast in float16, float32",
        "TensorFlow can use a GPU.",
    ]


@pytest.mark.parametrize("usable", [[V100, A100], [A100, V100]], ids=["by bus", "fastest first"])
def test_one_card_is_planned_for_by_its_own_memory_and_set_up_alone(make_machine, usable, monkeypatch):
    asked = make_machine(usable=usable)
    monkeypatch.setattr(process, "is_owned", lambda: True)
    for options, own in (({}, usable[0]), ({"gpus": "1"}, usable[1])):
        assert api.plan(model="scratch", **options)["available_bytes"] == own.memory.free
        assert asked.show.call_args.args[0] == [own.uuid]
    assert api.plan(model="scratch", strategy="mirrored")["available_bytes"] == A100.memory.free
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_a_mig_instance_has_its_own_memory(make_machine):
    parts = [card_of(f"MIG-{size}", f"NVIDIA A100 MIG {size}gb", size << 10, size << 10, (8, 0)) for size in (5, 10)]
    whole = card_of("GPU-cc33", "NVIDIA A100", 0, 0, (8, 0), [parts[0], None, parts[1]])
    make_machine(driver=[whole], visible="MIG-10", usable=parts[1:])
    assert api.plan(model="scratch")["available_bytes"] == 10 << 30


@pytest.mark.parametrize("is_nvidias", [False, True])
def test_unknown_memory_asks_for_a_limit(make_machine, is_nvidias, capsys):
    unknown = card_of("GPU-dd44", "Some GPU", 0, 0, (8, 0))
    make_machine(driver=[unknown] * is_nvidias, usable=[unknown])
    for options in ({}, {"memory_limit": "4GB"}):
        api.plan(model="scratch", **options)
        assert ("Pass --memory_limit" in capsys.readouterr().err) == (not options)


def test_a_card_that_the_libraries_have_dropped_or_not_yet_met_is_named(make_machine, monkeypatch):
    cards = [V100, A100, card_of("GPU-ee55", "NVIDIA GeForce RTX 5090", 32768, 32000, (12, 0))]
    make_machine(driver=cards, usable=cards)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "9.12.0.46")
    old, usual, new = (gpu["note"] for gpu in api.devices()["gpus"])
    assert ("<9.11" in old, usual, "crashes" in new) == (True, None, True)


def test_float32_means_no_tf32(card):
    card((8, 0))
    tf.config.experimental.enable_tensor_float_32_execution(True)
    placement.place(config.Hardware(memory_limit="4GB", precision="float32"))
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7", "memory/slurm/memory.limit_in_bytes"),
    ],
)
def test_a_jobs_memory_limit_is_found_in_its_nested_cgroup(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"5:cpu:/other\n{line}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup")
    assert machine.free_host_bytes() == 123_000_000


@pytest.mark.parametrize(
    ("files", "slurm", "cores"),
    [
        (
            {"job/cpu.max": "max 100000", "cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"},
            {},
            12,
        ),
        ({"job/cpu.max": "250000 100000", "job/step/cpu.max": "800000 100000"}, {}, 3),
        ({"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "50000"}, {}, 4),
        ({}, {"SLURM_CPUS_PER_TASK": "5", "SLURM_CPUS_ON_NODE": "10"}, 5),
        ({}, {"SLURM_CPUS_ON_NODE": "10"}, 10),
    ],
    ids=["affinity", "cgroup 2", "cgroup 1", "task", "node"],
)
def test_the_cores_are_those_that_the_process_is_allowed(files, slurm, cores, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": "0::/job/step\n3:cpu,cpuacct:/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(os, "environ", slurm)
    assert machine.usable_cores() == cores


def test_restarts_are_refused_on_windows(make_machine, corpus, tmp_path):
    make_machine(system="Windows")
    with pytest.raises(api.InputError, match="Windows lacks"):
        api.train(input=corpus, max_restarts=1, output=tmp_path / "run")


@pytest.fixture
def card(make_machine):
    return lambda capability: make_machine(usable=[card_of("GPU-ff66", "A card", 0, 0, capability)]).limit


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
