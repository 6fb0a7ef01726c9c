# shellcheck shell=sh disable=SC2086
set -f
PATH=$PATH:/usr/sbin:/sbin
failures=
run() { output=$("$@" 2>&1) || failures="${failures:+$failures; }$*: $output"; }
write() { echo "$1" >"$2"; }
# NIC MAC: setting the MAC that it has makes the kernel announce each of its addresses.
announce() {
    write 1 "/proc/sys/net/ipv4/conf/$1/arp_notify"
    write 1 "/proc/sys/net/ipv6/conf/$1/ndisc_notify"
    ip link set dev "$1" address "$2"
} 2>/dev/null
# OUTER INNER: deletes the tracked connections between a floating IP and its former host.
# In a guest that has no tool for that, the next reading shows the connections that are left.
forget() {
    if command -v conntrack >/dev/null; then
        conntrack -D -d "$1" -r "$2"
        conntrack -D -s "$2" -q "$1"
        return 0
    fi
    command -v python3 >/dev/null || return 0
    python3 - "$@" <<'PYTHON'
import socket, struct, sys
as_destination, as_source = (kind + socket.inet_aton(ip) for kind, ip in zip((b"\x08\0\2\0", b"\x08\0\1\0"), sys.argv[1:]))
netfilter = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
GET, DELETE, REQUEST, DUMP = 0x101, 0x102, 1, 0x300
send = lambda kind, flags, body: netfilter.send(struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body)
send(GET, REQUEST | DUMP, b"\2\0\0\0")
flows, data = [], netfilter.recv(1 << 16)
while struct.unpack_from("IH", data)[1] > 3:
    size = struct.unpack_from("I", data)[0]
    flows += [data[16:size]] * (as_destination in data[:size] and as_source in data[:size])
    data = data[size:] or netfilter.recv(1 << 16)
for flow in flows:
    send(DELETE, REQUEST, flow)
PYTHON
}
stop_if_failed() { [ -z "$failures" ] || { echo $failures >&2; exit 1; }; }
