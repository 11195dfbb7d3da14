#!/bin/bash
# Runs a dkm command under Slurm, through as many time limits and pre-emptions as it takes:
#
#     sbatch cluster/dkm.sbatch fit --config job.toml
#
# Submit it from a shell in which `dkm` is on the PATH. Flags before the script's name override the
# lines below.
#
#SBATCH --job-name=dkm
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@90
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=dkm-%j.log

set -u
most_restarts=50

dkm "$@" &
dkm=$!

# USR1 is the warning before the time limit. TERM is `scancel`, which must not requeue, or a
# pre-emption, which Slurm requeues itself. On either, dkm checkpoints and exits with 75.
warned=''
trap 'interrupted=1 warned=1; kill -USR1 "$dkm"' USR1
trap 'interrupted=1 warned=; kill -TERM "$dkm"' TERM

interrupted=1
while [[ $interrupted ]]; do # a signal ends `wait` early
    interrupted=''
    wait "$dkm"
    status=$?
done

# A status above 128 means that the signal came before dkm was ready for it.
if [[ $warned ]] && ((status == 75 || status > 128)); then
    if ((${SLURM_RESTART_COUNT:-0} < most_restarts)); then
        echo "$(date +%FT%T%z) Time is nearly up: requeueing job $SLURM_JOB_ID"
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "$(date +%FT%T%z) Stopping after $most_restarts restarts: submit it again to resume"
    fi
fi
exit "$status"
