#!/bin/bash
# Test hosts on one machine: network namespaces on a bridge, with no route out. Needs root and iproute2.
#
#   scripts/cluster/hosts.sh up N [RATE]   make N hosts and print their names, joined by commas;
#                                          RATE, such as 100mbit, limits what each host sends
#   scripts/cluster/hosts.sh down          end what runs on them, and remove them
#
# The hosts are PREFIX-h1 to PREFIX-hN, at 10.77.0.1 to 10.77.0.N. PREFIX is $MPISGD_TEST_PREFIX, by default
# mpisgd: two users of one machine choose different ones. ssh.sh runs a command on a host. With MPICH:
#
#   hosts=$(scripts/cluster/hosts.sh up 4 100mbit) ssh=$PWD/scripts/cluster/ssh.sh
#   "$ssh" "${hosts%%,*}" env UCX_TLS=tcp,self mpiexec -launcher ssh -launcher-exec "$ssh" -hosts "$hosts" mpisgd doctor
#   scripts/cluster/hosts.sh down
set -euo pipefail
prefix=${MPISGD_TEST_PREFIX:-mpisgd}
switch=$prefix-switch
hosts_file=/run/$prefix-hosts # each host's /etc/hosts

delete_hosts() {
    local namespace processes
    for namespace in $(ip netns list | cut -d' ' -f1); do
        [[ $namespace =~ ^"$prefix"-(h[0-9]+|switch)$ ]] || continue
        while processes=$(ip netns pids "$namespace") && [[ $processes ]]; do
            xargs kill -KILL <<<"$processes" 2>/dev/null || true
            sleep 0.1
        done
        ip netns delete "$namespace"
    done
    rm -f "$hosts_file"
}

create_hosts() {
    local count=$1 rate=${2:-} number host
    ip netns add "$switch" # this fails if the prefix is in use, before anything of its owner's is touched
    trap delete_hosts EXIT
    ip -n "$switch" link add name wire up type bridge
    echo "127.0.0.1 localhost" >"$hosts_file"
    for ((number = 1; number <= count; number++)); do
        host=$prefix-h$number
        ip netns add "$host"
        ip -n "$switch" link add name "port$number" up master wire type veth peer name eth0 netns "$host"
        ip -n "$host" address add "10.77.0.$number/24" dev eth0
        ip -n "$host" link set lo up
        ip -n "$host" link set eth0 up
        if [[ $rate ]]; then
            tc -n "$host" qdisc add dev eth0 root tbf rate "$rate" burst 64kb latency 50ms
        fi
        echo "10.77.0.$number $host" >>"$hosts_file"
    done
    trap - EXIT
    tail -n +2 "$hosts_file" | cut -d' ' -f2 | paste -sd,
}

if [[ ${1:-} == up && ${2:-} =~ ^[1-9][0-9]?$ ]]; then
    create_hosts "$2" "${3:-}"
elif [[ ${1:-} == down ]]; then
    delete_hosts
else
    echo "usage: $0 up N [RATE] | down" >&2
    exit 2
fi
