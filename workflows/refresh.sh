#!/bin/bash
# A recurring job: label new data with the last model, then refit from that model, so that the
# clusters keep their numbers. Running it again with the same RUN resumes it or does nothing.
#
#     refresh.sh JOB.toml HISTORY RUN [INPUT]
#
# RUN names a folder in HISTORY, and must sort after the earlier runs' names, as dates do. It gets
# labels.zarr (by the last model), model.zarr, report.html and summary.json (with the drift).

set -euo pipefail
shopt -s nullglob
trap 'exit 75' TERM USR1 # bash first waits for dkm, which checkpoints if it got the signal too

fail() {
    echo "refresh.sh: $1" >&2
    exit 2
}

(($# == 3 || $# == 4)) || fail "usage: refresh.sh JOB.toml HISTORY RUN [INPUT]"
[[ $2 && $3 == [!.]* && $3 != */* ]] || fail "HISTORY must be a folder, and RUN a plain name"
config=$1 history=${2%/} input=("${@:4}")
run=$history/$3

before() { (LC_ALL=C; [[ $1 < $2 ]]); } # the same order in any locale

last=''
for model in "$history"/*/model.zarr; do
    other=${model%/*}
    if before "$other" "$run" && before "${last%/*}" "$other"; then
        last=$model
    elif before "$run" "$other" && [[ ! -e $run/model.zarr ]]; then
        fail "$run would come before the finished run $other"
    fi
done

mkdir -p -- "$run"
start=()
if [[ $last ]]; then
    dkm predict --config="$config" --output="$run/labels.zarr" -- "$last" "${input[@]}"
    start=(--init="$last")
fi
summary=$(dkm fit --config="$config" "${start[@]}" --output="$run/model.zarr" \
    --report="$run/report.html" --json ${4+--} "${input[@]}")
[[ -s $run/summary.json ]] || printf '%s\n' "$summary" >"$run/summary.json"
