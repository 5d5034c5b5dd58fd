#!/bin/bash
# Train until the time limit is near, save, and go back in the queue until the script ends.
#
#   sbatch examples/requeue.sbatch python examples/resumable.py --steps 100000
#
#SBATCH --job-name=thinwire
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Every task gets SIGUSR1 two minutes before the limit. A save must fit in that time.
#SBATCH --signal=USR1@120

# A pre-emption sends SIGTERM to this shell too, which must outlive the save.
trap : TERM

# Each task is a rank. Killing on a bad exit would hit a rank that is leaving after its save, and
# hide the status that asks for a requeue.
srun --kill-on-bad-exit=0 "$@"
status=$?

# Checkpoints exits with 128 plus the signal, once it has saved. After a pre-emption's SIGTERM, it
# is Slurm that requeues the job, and after scancel's nothing should.
if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
