# Run on this machine.
cores: all
rerun-incomplete: true # a killed fit then resumes from its checkpoint
keep-going: true       # one bad dataset does not stop the others
