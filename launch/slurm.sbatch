#!/usr/bin/env bash
# Submit from the root of the checkout. Arguments go to train.py. With --checkpoints, a job that
# is requeued goes on from its last save.
#   sbatch --nodes 4 launch/slurm.sbatch --model 8b --bf16 --batch-size 64 --checkpoints runs/8b
#SBATCH --job-name=paraminit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export NODES=$SLURM_JOB_NUM_NODES

# Slurm runs a copy of this file, so paths start from the folder of submission.
# SLURM_NODEID is expanded on each node.
# shellcheck disable=SC2016
exec srun --kill-on-bad-exit \
  bash -c 'NODE_RANK=$SLURM_NODEID exec launch/many_nodes.sh "$@"' bash "$@"
