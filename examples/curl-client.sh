#!/bin/sh
# A client with only curl and jq: counts the words of a file on some taker.
# Usage: curl-client.sh FILE
set -eu
# shellcheck source=examples/common.sh
. "$(dirname "$0")/common.sh"

hash=$(call files --data-binary @- <"$1" | jq -r .hash)
job=$(jq -n --arg hash "$hash" '{command: ["wc", "-w", "in.txt"], inputs: {"in.txt": $hash}}')
batch=$(post_json batches "$job" | jq -er .batch)

status=NEW
while [ "$status" != DONE ]; do
    result=$(call "jobs/$batch.1?wait=30s")
    status=$(printf %s "$result" | jq -r .status)
done
call "jobs/$batch.1/stdout"
[ "$(printf %s "$result" | jq -r .outcome)" = SUCCEEDED ]
