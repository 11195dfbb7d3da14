# Run each step as a Slurm job. dkm takes its memory budget from the job's allocation.
executor: slurm
jobs: 20
rerun-incomplete: true
keep-going: true
retries: 3                      # a step that hits its time limit resumes from its checkpoint
slurm-requeue: true             # and so does one that is pre-empted
slurm-status-command: squeue    # works without Slurm's accounting database
slurm-pass-command-as-script: true
latency-wait: 60

default-resources:
  mem_mb: 8000
  runtime: 240 # minutes
  # slurm_partition: compute
  # slurm_account: my-project
