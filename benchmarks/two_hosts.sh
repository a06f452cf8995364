#!/bin/sh
# Runs a command as two MPI ranks in two network namespaces, so that they can talk only over TCP.
#
#     benchmarks/two_hosts.sh treadle run model.onnx --mesh 2 --shard auto --check
#
# It needs unshare and ip. All that it makes lies inside namespaces that end with it.
set -eu
if [ -z "${TWO_HOSTS_INSIDE:-}" ]; then
    TWO_HOSTS_INSIDE=1 exec unshare --map-root-user --net --mount "$0" "$@"
fi

mount -t tmpfs none /run
ip link add name left type veth peer name right
for side in left:10.77.0.1 right:10.77.0.2; do
    link=${side%:*} host=${side#*:}
    ip netns add "$host"
    ip link set dev "$link" netns "$host"
    ip -n "$host" address add "$host/24" dev "$link"
    ip -n "$host" link set dev "$link" up
    ip -n "$host" link set dev lo up
done

# This stands in for ssh: it skips the options, and runs the rest on the host.
cat > /run/enter <<'END'
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "$host" sh -c "$*"
END
chmod +x /run/enter

export FI_PROVIDER=tcp UCX_TLS=tcp,self MPIR_CVAR_NOLOCAL=1
ip netns exec 10.77.0.1 mpiexec -launcher ssh -launcher-exec /run/enter -iface left \
    -hosts 10.77.0.1,10.77.0.2 -n 2 "$@"
echo "bytes over the link: $(ip netns exec 10.77.0.2 cat /sys/class/net/right/statistics/rx_bytes)"
