#!/usr/bin/env bash
# Trains on several nodes, and goes on in a new allocation after the time limit, a preemption or a lost node.
#
#   sbatch --nodes 4 --time 24:00:00 scripts/train.sbatch run.yaml [dotted.key=value ...]
#
# Submit it with foundry-ext on the PATH, from a folder that every node sees. Options that you give to
# sbatch replace these. The signal's 600 seconds must cover one step and one save.
#
#SBATCH --job-name=foundry-ext
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append

set -u
if [[ $# -eq 0 || -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch [OPTION ...] train.sbatch FILE [dotted.key=value ...]" >&2
    exit 2
fi

# A requeued job keeps its number, so a run that has no name in its YAML finds its folder again.
export RUN_NAME=${RUN_NAME:-slurm-$SLURM_JOB_ID}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} PYTHONUNBUFFERED=1

# The ranks answer SIGTERM by saving. It goes through scancel, because srun would kill them on receiving it.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# When a job is preempted or cancelled, Slurm signals the ranks itself. Leaving now would cut their save short.
trap : TERM

# One task for each rank: Composer's launcher would not pass a signal on.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c '
    export WORLD_SIZE=$SLURM_NTASKS RANK=$SLURM_PROCID NODE_RANK=$SLURM_NODEID
    export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_NNODES)) LOCAL_RANK=$SLURM_LOCALID
    exec foundry-ext train "$@"' rank "$@" &
step=$!

# A trapped signal interrupts `wait`. Once the step is over, waiting again gives its status.
while kill -0 "$step" 2> /dev/null; do
    wait "$step"
done
wait "$step"
status=$?

# Slurm itself requeues after a preemption or a node's failure. An error in the run would only recur.
if $out_of_time && [[ $status -ne 0 ]]; then
    echo "The time limit is near: requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
