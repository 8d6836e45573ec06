"""The layout that `Trainer` derives from the variables of SLURM and torchrun."""

import os
from datetime import timedelta

import pytest
import torch
from cli_utils import create_run_inputs
from lightning.pytorch.accelerators import CUDAAccelerator
from process_utils import find_free_port, get_srun_variables

import dpo_lightning as dpo

BATCH_SCRIPT = {"SLURM_NTASKS": "4", "SLURM_NNODES": "1", "SLURM_PROCID": "0", "SLURM_TASK_PID": "77"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "RANK": "6", "LOCAL_RANK": "2"}
NO_STEP = {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.fixture
def create_trainer(monkeypatch):
    """Return a function that creates a `Trainer` under the given variables, with `gpu_count` mock GPUs."""

    def create(variables, gpu_count, devices="auto", **options):
        monkeypatch.setattr(os, "environ", {**os.environ, **variables})
        monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: gpu_count > 0))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr("lightning.fabric.utilities.rank_zero.rank_zero_only.rank", 0)
        return dpo.Trainer("cuda" if gpu_count else "cpu", devices, **options)

    return create


@pytest.mark.parametrize(
    ("variables", "gpu_count", "options", "expected"),
    [
        (get_srun_variables(6, [4, 4]), 4, {}, (6, 8, "cuda:2")),
        (get_srun_variables(6, [4, 4]), 4, {"devices": 4, "num_nodes": 2, "strategy": "ddp"}, (6, 8, "cuda:2")),
        (get_srun_variables(6, [4, 4]), 1, {}, (6, 8, "cuda:0")),
        (get_srun_variables(6, [4, 4]), 1, {"devices": 1}, (6, 8, "cuda:0")),
        (get_srun_variables(1, [2]), 4, {"devices": [2, 3]}, (1, 2, "cuda:3")),
        (get_srun_variables(1, [2]), 0, {}, (1, 2, "cpu")),
        (get_srun_variables(4, [2, 2, 1]) | {"SLURM_TASKS_PER_NODE": "2(x2),1"}, 1, {}, (4, 5, "cuda:0")),
        (get_srun_variables(0, [1]), 4, {}, (0, 4, "cuda:0")),
        (get_srun_variables(0, [1]) | {"LOCAL_RANK": "3"}, 4, {}, (3, 4, "cuda:3")),
        (get_srun_variables(0, [1]), 1, {}, (0, 1, "cuda:0")),
        (get_srun_variables(1, [1, 1]), 4, {}, (4, 8, "cuda:0")),
        (get_srun_variables(1, [1, 1]), 1, {}, (1, 2, "cuda:0")),
        (NO_STEP, 1, {}, (0, 4, "cuda:0")),
        (BATCH_SCRIPT, 2, {}, (0, 2, "cuda:0")),
        (BATCH_SCRIPT, 1, {}, (0, 1, "cuda:0")),
        ({"SLURM_NTASKS": "8", "SLURM_NNODES": "2"}, 0, {}, (0, 1, "cpu")),
        (get_srun_variables(0, [4]) | {"SLURM_STEP_ID": "4294967290"}, 2, {}, (0, 2, "cuda:0")),
        (TORCHRUN, 4, {}, (6, 8, "cuda:2")),
        (TORCHRUN | get_srun_variables(1, [1, 1]), 4, {"devices": 4}, (6, 8, "cuda:2")),
        ({}, 1, {"devices": 1, "strategy": "ddp"}, (0, 1, "cuda:0")),
    ],
)
def test_trainer_under_launcher_derives_rank_world_size_and_device(
    create_trainer, variables, gpu_count, options, expected
):
    trainer = create_trainer(variables, gpu_count, **options)
    assert (trainer.global_rank, trainer.world_size, str(trainer.strategy.root_device)) == expected
    assert trainer.world_size == 1 or trainer.strategy.process_group_backend == "gloo"


@pytest.mark.parametrize(
    ("variables", "options", "expected_world_size"),
    [
        ({}, {}, 1),
        (BATCH_SCRIPT, {}, 1),
        (get_srun_variables(0, [1]), {}, 1),
        ({}, {"strategy": "ddp"}, 4),
        (TORCHRUN, {}, 8),
        (get_srun_variables(6, [4, 4]), {}, 8),
        (get_srun_variables(1, [1, 1]), {}, 8),
    ],
)
def test_trainer_without_devices_uses_one_unless_asked(create_trainer, variables, options, expected_world_size):
    assert create_trainer(variables, 4, None, **options).world_size == expected_world_size


@pytest.mark.parametrize(("has_terminal", "expected_world_size"), [(True, 1), (False, 4)])
def test_trainer_in_pty_job_ignores_tasks_only_in_the_shell(
    create_trainer, monkeypatch, has_terminal, expected_world_size
):
    monkeypatch.setattr("dpo_lightning.engine.cluster._has_controlling_terminal", lambda: has_terminal)
    assert create_trainer(get_srun_variables(0, [4]) | {"SLURM_PTY_PORT": "1"}, 1).world_size == expected_world_size


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        (get_srun_variables(0, [4]), {"devices": 2}, "trainer.devices selects 2.* 4 .*SLURM_NTASKS=4"),
        (get_srun_variables(0, [4]), {"devices": 1}, "trainer.devices selects 1.*SLURM_NTASKS=4"),
        (get_srun_variables(0, [4]), {"num_nodes": 2}, "trainer.num_nodes is 2.*SLURM_NNODES=1"),
        (get_srun_variables(0, [1]), {"num_nodes": 2}, "trainer.num_nodes is 2.*SLURM_NNODES=1"),
        (get_srun_variables(0, [4]), {"strategy": "single_device"}, "must be ddp with SLURM_NTASKS=4"),
        (get_srun_variables(0, [1, 1]), {"strategy": "single_device"}, "must be ddp with SLURM_NTASKS=2"),
        (get_srun_variables(0, [4]) | {"SLURM_TASKS_PER_NODE": "3"}, {}, "PER_NODE=3 disagrees with SLURM_NTASKS=4"),
        (get_srun_variables(0, [4]) | {"SLURM_PROCID": "4"}, {}, "SLURM_PROCID=4 disagrees with SLURM_NTASKS=4"),
        (get_srun_variables(0, [4]) | {"SLURM_NTASKS": "x"}, {}, "SLURM_NTASKS must be a whole number"),
        (BATCH_SCRIPT | {"SLURM_NNODES": "2"}, {}, "SLURM_NNODES is 2.*srun"),
        (TORCHRUN, {"devices": 2}, "trainer.devices selects 2.*LOCAL_WORLD_SIZE=4"),
        (TORCHRUN, {"num_nodes": 3}, "trainer.num_nodes is 3.*WORLD_SIZE=8"),
    ],
)
def test_trainer_with_conflicting_layout_names_both_values(create_trainer, variables, options, message):
    with pytest.raises(dpo.InputError, match=message):
        create_trainer(variables, 4, **options)


@pytest.mark.parametrize(
    ("nodes", "expected"), [("gpu[07-09,12],cpu[1-2]", "gpu07"), ("a,b[1-2]", "a"), ("r[1-2]n[3-4]", "r1n3")]
)
def test_main_address_under_slurm_is_first_node_of_step(create_trainer, nodes, expected):
    trainer = create_trainer(get_srun_variables(0, [2]) | {"SLURM_STEP_NODELIST": nodes}, 0)
    os.environ.pop("MASTER_ADDR", None)
    assert trainer.strategy.cluster_environment.main_address == expected


def test_predict_when_other_task_never_starts_raises_input_error(tmp_path, monkeypatch):
    for name, value in (get_srun_variables(0, [2]) | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_PORT", find_free_port())
    monkeypatch.setattr("dpo_lightning.engine.trainer.STARTUP_TIMEOUT", timedelta(seconds=0.2))
    with pytest.raises(dpo.InputError, match="Rank 0 of 2 could not connect"):
        dpo.predict(*create_run_inputs(tmp_path), output=tmp_path / "run", trainer=dpo.Trainer("cpu"))
