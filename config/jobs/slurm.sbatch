#!/bin/bash
# Runs a program as one mesh on a Slurm allocation, and restarts a failed rank up to three times:
#
#   sbatch --nodes=2 --gpus-per-node=8 slurm.sbatch PROGRAM ARGUMENTS...
#
# The job has its nodes to itself, and runs one rank for each of their GPUs. To warn the ranks
# 90 s before the time limit, add --signal=USR1@90. Their program must then handle SIGUSR1.
#
# `shardwire` must be in PATH. The mesh is named job-ID, where ID is the Slurm job's id. You can run
# `shardwire top job-ID`, `shardwire logs job-ID` and `shardwire repl job-ID` on any host that
# shares your home folder, which holds the mesh's addresses and the token.
#
#SBATCH --job-name=shardwire
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive

exec shardwire launch --on slurm \
  --mesh "hosts=$SLURM_JOB_NUM_NODES,gpus=${SLURM_GPUS_ON_NODE:-1}" \
  --name "job-$SLURM_JOB_ID" --log-dir "job-$SLURM_JOB_ID-logs" --restarts 3 \
  -- "$@"
