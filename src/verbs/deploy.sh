# shellcheck shell=sh
# Runs on a host of `space deploy`, with its name, an action and that action's arguments.
# Its lines are joined into one, so each ends as if the next stood beside it.

# Hosts may share a home, and one machine may be listed under several names.
here=$HOME/.local/share/jobspace-deploy/$(printf %s "$1" | tr -c A-Za-z0-9.@- _);
action=$2;
shift 2;
fail() { echo "$*" >&2; exit 1; };
last_words() { tail -n 2 "$here/log" 2>/dev/null | tr '\n' ' '; };
# The number may be another process's by now.
runs() { pid=$(cat "$here/pid" 2>/dev/null) && grep -qsF "$here/access.toml" "/proc/$pid/cmdline"; };
has_joined() { grep -e 'connected to the server' -e 'keeps trying' "$here/log" | tail -n 1 | grep -q connected; };
within() { tries=$1; shift; until "$@"; do [ $((tries -= 1)) -gt 0 ] || return; sleep 0.1; done; };
is_gone() { if runs; then return 1; fi; };
# A process has no command line while it executes a program, so only its number tells whether a new taker lives.
is_settled() { has_joined || ! kill -0 "$!" 2>/dev/null; };

case $action in
look)
    if runs; then echo running; elif command -v job-taker >/dev/null; then echo installed; else uname -sm; fi ;;
put)
    (umask 077 && mkdir -p "$here" && cat >"$here/new" && chmod u+x "$here/new" && mv "$here/new" "$here/$1") ;;
start)
    : >"$here/log";
    setsid "$(command -v job-taker || echo "$here/job-taker")" --access "$here/access.toml" --config "$here/site.toml" "$@" </dev/null >>"$here/log" 2>&1 &
    echo $! >"$here/pid";
    within 300 is_settled;
    if runs && has_joined; then echo started; exit; fi;
    said=$(last_words);
    runs && kill "$pid";
    rm -f "$here/access.toml";
    fail "${said:-its taker has not joined, and has logged nothing}" ;;
check)
    runs || fail "no taker runs. $(last_words)";
    has_joined || fail "its taker is cut off. $(last_words)";
    echo running ;;
drain)
    if runs; then grep -q draining "$here/log" || kill "$pid"; echo draining; else rm -f "$here/access.toml"; echo stopped; fi ;;
stop)
    for _ in 1 2; do runs && kill "$pid" && within 5 is_gone; done;
    within 600 is_gone || fail "its taker has not ended. $(last_words)";
    rm -f "$here/access.toml";
    echo stopped ;;
esac
