#!/bin/bash
# A stand-in for ssh that runs a command on one of the test hosts of hosts.sh.
#
#   scripts/cluster/ssh.sh [-OPTION...] HOST COMMAND...
#
# As with ssh, a shell reads the words of COMMAND again, so quote them twice. Unlike ssh, this keeps the
# environment and the working directory. The host has its own name and shared memory, so MPI must use the network.
set -eu
while [[ $1 == -* ]]; do shift; done
host=$1
shift
exec ip netns exec "$host" unshare --uts --ipc bash -ec '
    hostname "$0"
    mount --bind "/run/${0%-h*}-hosts" /etc/hosts
    mount -t tmpfs shm /dev/shm
    exec bash -c "$1"' "$host" "$*"
