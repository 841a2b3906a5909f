"""scripts/train.sbatch on two one-rank nodes. Slurm's commands are stand-ins, and the ranks are real."""

import os
import signal
import subprocess
import sys
import time

import pytest
import yaml

from tests.support.docs import ROOT
from tests.support.processes import rank_environments
from tests.support.runs import step_metrics, tiny_config

COMMANDS = {
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        for task in 0 1; do
            SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_PROCID=$task SLURM_NODEID=$task SLURM_LOCALID=0 "$@" &
            tasks+=($!)
        done
        echo "${tasks[@]}" > tasks
        for task in "${tasks[@]}"; do wait "$task" || status=$?; done
        exit "${status:-0}"
    """,
    "scancel": '[[ "$*" == "--signal=TERM 42" ]] && kill -TERM $(cat tasks)',
    "scontrol": """
        if [[ $1 == show ]]; then printf '127.0.0.1\\nsecond-node\\n'; else echo "$@" >> requests; fi
    """,
}


def submit(folder, program, *arguments):
    for name, body in {**COMMANDS, "foundry-ext": program}.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "n[1-2]", "PATH": f"{folder}:{os.environ['PATH']}"}
    port = rank_environments(1)[0]["MASTER_PORT"]
    environment = {**os.environ, **slurm, "MASTER_PORT": port, "PYTHONPATH": str(ROOT)}
    return subprocess.Popen([ROOT / "scripts/train.sbatch", *arguments], cwd=folder, env=environment)


def wait_for(condition, job):
    while not condition():
        assert job.poll() is None
        time.sleep(0.05)


@pytest.mark.slow
def test_a_run_without_a_name_is_requeued_and_continues(tmp_path):
    config = tiny_config("llama", tmp_path, max_duration="100000ba")
    del config["run_dir"]
    (tmp_path / "my run.yaml").write_text(yaml.safe_dump(config))
    program, run = f'exec {sys.executable} -m foundry_ext "$@"', tmp_path / "runs/slurm-42"

    job = submit(tmp_path, program, "my run.yaml")
    wait_for((run / "metrics.jsonl").exists, job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait() == 128 + signal.SIGTERM
    assert (tmp_path / "requests").read_text() == "requeue 42\n"
    seconds = step_metrics(run, "step_seconds")

    assert submit(tmp_path, program, "my run.yaml", f"max_duration={len(seconds) + 2}ba").wait() == 0
    assert step_metrics(run, "step") == list(range(1, len(seconds) + 3))
    assert step_metrics(run, "step_seconds")[:-2] == seconds, "no step is taken again"
    assert (tmp_path / "requests").read_text() == "requeue 42\n"


@pytest.mark.parametrize(
    ("sent", "status"),
    [(None, 1), (signal.SIGTERM, 143), (signal.SIGUSR1, 0)],
    ids=["failed", "cancelled", "finished just in time"],
)
def test_nothing_else_is_requeued(tmp_path, sent, status):
    program = f"trap : TERM; until [[ -e end ]]; do sleep 0.05; done; exit {status}"
    job = submit(tmp_path, program.replace("until", "touch ready$RANK; until"), "run.yaml")
    wait_for(lambda: all((tmp_path / name).exists() for name in ("ready0", "ready1", "tasks")), job)
    if sent:
        job.send_signal(sent)
    (tmp_path / "end").touch()
    assert job.wait() == status
    assert not (tmp_path / "requests").exists()
