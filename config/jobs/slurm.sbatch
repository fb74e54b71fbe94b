#!/bin/bash
# Runs a program as one mesh on a Slurm allocation, and starts a rank again if it fails:
#
#   sbatch --nodes=2 --gpus-per-node=8 slurm.sbatch PROGRAM ARGUMENTS...
#
# The job has its nodes to itself, and runs one rank for each of their GPUs. To have the ranks warned
# 90 s before the time limit, add --signal=USR1@90; their program must then handle SIGUSR1.
#
# `shardwire` must be in PATH. From a host that shares your home folder, and so the token,
# `shardwire top job-ID`, `shardwire logs job-ID` and `shardwire repl job-ID` reach the mesh.
#
#SBATCH --job-name=shardwire
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive

exec shardwire launch --on slurm \
  --mesh "hosts=$SLURM_JOB_NUM_NODES,gpus=${SLURM_GPUS_ON_NODE:-1}" \
  --name "job-$SLURM_JOB_ID" --log-dir "job-$SLURM_JOB_ID-logs" --restarts 3 \
  -- "$@"
