# shellcheck shell=sh
# Sourced by the examples that use curl. Finds the server as `space` does, and defines `call`.

if [ -z "${SPACE_URL:-}" ]; then
    access=${SPACE_ACCESS:-${XDG_DATA_HOME:-$HOME/.local/share}/jobspace/access.toml}
    SPACE_URL=$(sed -n 's/^url *= *"\(.*\)"/\1/p' "$access")
    SPACE_TOKEN=$(sed -n 's/^token *= *"\(.*\)"/\1/p' "$access")
fi
# Not exported, so that no job inherits them.
url=$SPACE_URL token=$SPACE_TOKEN
unset SPACE_URL SPACE_TOKEN SPACE_ACCESS

# call PATH [CURL OPTION...]: one request to the space `main`, answered in JSON where it can be.
# The token goes by a file descriptor, since other users can see a command's arguments.
call() {
    path=$1
    shift
    curl -sS --fail-with-body -H @/dev/fd/3 -H 'Accept: application/json' "$@" "$url/v1/spaces/main/$path" 3<<HEADER
Authorization: Bearer $token
HEADER
}

# post_json PATH JSON
post_json() {
    call "$1" -H 'Content-Type: application/json' --data-binary "$2"
}
