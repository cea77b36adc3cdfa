#!/bin/sh
# A taker with only curl and jq. It runs one job at a time, with the files that were uploaded for
# it, and returns both streams. It leaves when no job has come for a while.
# Usage: curl-taker.sh [WAIT]
set -eu
# shellcheck source=examples/common.sh
. "$(dirname "$0")/common.sh"

patience=${1:-1m}
template='<Job xmlns="http://www.unicore.eu/unicore6/spaces/job"><Status>NEW</Status></Job>'
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

while :; do
    call "take?wait=$patience&lease=1m&taker=curl" -d "$template" >"$work/job.json"
    [ -s "$work/job.json" ] || break
    lease=leases/$(jq -r .lease "$work/job.json")
    rm -rf "$work/job" && mkdir "$work/job"

    # jq quotes every text for the shell, so none of them is run as code.
    eval "set -- $(jq -r '[.inputs | to_entries[] | .key, (.value | split(":")[0])] | @sh' "$work/job.json")"
    while [ $# -gt 0 ]; do
        call "files/$2" --create-dirs -o "$work/job/$1"
        shift 2
    done
    eval "set -- $(jq -r '.command // ["false"] | @sh' "$work/job.json")"

    (while sleep 20; do call "$lease/renew" -X POST; done) >/dev/null 2>&1 &
    renewer=$!
    code=0
    (cd "$work/job" && exec "$@") </dev/null >"$work/stdout" 2>"$work/stderr" || code=$?
    kill "$renewer"

    call "$lease/stdout" -T "$work/stdout"
    call "$lease/stderr" -T "$work/stderr"
    post_json "$lease/complete" "{\"exit_code\":$code}" >/dev/null
done
