#!/bin/bash
# Runs Ray's head and the service in KubeRay's head container. If either ends, so does the
# container. KubeRay then replaces the pod, and jobs continue from their last checkpoints.
set -u
ulimit -n 65536

stop() {
    trap - TERM INT
    for process in "${service:-}" "$ray"; do # the service needs Ray to shut down
        [ -n "$process" ] && kill "$process" 2> /dev/null && wait "$process"
    done
    exit "$1"
}

# This is KubeRay's own `ray start`, without the Ray Client server, whose failure ends the head.
bash -c "exec python -P -m millpond_train.node_internals ${KUBERAY_GEN_RAY_START_CMD#ray }" &
ray=$!
trap 'stop 0' TERM INT

until ray job list --address http://127.0.0.1:8265 &> /dev/null; do
    kill -0 "$ray" 2> /dev/null || exit 1
    sleep 2
done

millpond serve --ray-address auto "$@" &
service=$!
wait -n "$ray" "$service"
stop 1
