# shellcheck shell=bash
# What each session of the manual's examples starts with. ADDRESS is a free loopback address.

cp -r "$REPOSITORY"/examples/samples/. .
export HOME=$PWD/../home
mkdir "$HOME" ../bin
HOME=$(realpath "$HOME")
unset XDG_DATA_HOME XDG_STATE_HOME
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

# Sessions run side by side, so each server gets its own address in place of the one that the page shows.
cat >../bin/space-server <<WRAPPER
#!/bin/sh
case "\$*" in
    [a-z]*) ;;
    *0.0.0.0*) set -- "\$@" --listen $ADDRESS --tls ;;
    *) set -- "\$@" --listen $ADDRESS ;;
esac
exec '$(command -v space-server)' "\$@"
WRAPPER
chmod +x ../bin/space-server
PATH=$(realpath ../bin):$PATH

start_server() {
    space-server 2>../server.log &
    until space ready; do kill -0 $! || return; done
}

start_taker() {
    job-taker --name lab1 --cpus 4 --memory 8G "$@" 2>../taker.log &
    until space takers | grep -q lab1; do kill -0 $! && sleep 0.02 || return; done
}
