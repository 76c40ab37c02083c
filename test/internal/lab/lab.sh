#!/bin/bash
# lab.sh ENGINE PROGRAM starts a cluster on this machine: etcd, CephFS or GlusterFS, and three members. It then reads commands,
# of which 'lab_help' lists its own. Everything is in namespaces and in memory, and ends with the script. It needs root.
#
# ENGINE is ceph, gluster or local. The last is one directory that the members share, and needs only etcd.
#
#   front  192.0.2.1 is here, and the members are .11 to .13. They share out the service addresses .101 to .103.
#   back   198.51.100.1 is the storage, .2 is etcd, and the members are .11 to .13.
#
# With LAB_NETWORK=inherit the caller has made a network namespace for it, and any tap0 there joins the front network.
# LAB_ARGS has further options for 'nfsrdmad serve', and LAB_MEMBERS those of the members that are started at once.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

if [[ ${LAB_INSIDE:-} == "" ]]; then
  [[ $# == 2 && $EUID == 0 ]] || { echo "run as root: $0 ceph|gluster|local PROGRAM" >&2 && exit 2; }
  own_network=(--net)
  [[ ${LAB_NETWORK:-} != inherit ]] || own_network=()
  export LAB_INSIDE=1 engine=$1 program
  program=$(realpath "$2")
  # The last argument makes this file the new shell's start-up file, whether or not that has a terminal.
  exec unshare "${own_network[@]}" --mount --pid --fork --mount-proc --kill-child env BASH_ENV="$0" bash --rcfile "$0" -s
fi
unset BASH_ENV

work=/run/lab
export CEPH_CONF=$work/ceph.conf
declare -a hosts servers mounts

need() { # PROGRAM PACKAGES
  command -v "$1" >/dev/null || { echo "$1 is missing: apt-get install $2" >&2 && exit 1; }
}

await() { # WHAT COMMAND...
  local deadline=$((SECONDS + 120))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "gave up waiting for $1" >&2 && return 1; }
    sleep 0.1
  done
}

# background LOG COMMAND... leaves the process ID in $!. The process gets no signal from the terminal, and its end is not reported.
background() {
  set +m
  setsid "${@:2}" </dev/null >>"$work/$1.log" 2>&1 &
  disown
}

start_etcd() {
  background etcd etcd --data-dir $work/etcd --listen-client-urls http://198.51.100.2:2379 \
    --advertise-client-urls http://198.51.100.2:2379 --listen-peer-urls http://127.0.0.1:2380
  etcd_process=$!
}

stop_etcd() { kill -KILL "$etcd_process"; }

start_local() { mkdir $work/shared; }

mount_local() { on "$1" mount --bind $work/shared $work/export; }

start_ceph() {
  need ceph-fuse "ceph-mon ceph-osd ceph-mds ceph-fuse ceph-common"
  mkdir $work/{mon,osd,mds}
  printf '%s\n' '[global]' "fsid=$(cat /proc/sys/kernel/random/uuid)" mon_host=198.51.100.1 public_addr=198.51.100.1 \
    auth_{cluster,service,client}_required=none run_dir=$work log_file=$work/ceph.log mon_cluster_log_file=$work/ceph.log \
    mon_data=$work/mon osd_data=$work/osd mds_data=$work/mds osd_objectstore=memstore memstore_device_bytes=4000000000 \
    osd_pool_default_size=1 osd_crush_chooseleaf_type=0 paxos_propose_interval=0.05 '[client]' public_addr= >$CEPH_CONF
  ceph-mon -i a --mkfs && ceph-mon -i a
  ceph osd create && ceph-osd -i 0 --mkfs && ceph-osd -i 0
  ceph osd pool create meta 8 && ceph osd pool create data 8
  ceph fs new fs meta data && ceph-mds -i a
  await "Ceph's metadata server" bash -c 'ceph mds stat | grep -q up:active'
  ceph-mds -i standby
}

# docs/cluster.md gives the reason for each option.
mount_ceph() { mount_fuse "$1" "${2:-$work/export}" ceph-fuse -f --fuse_disable_pagecache=true --client_readahead_min=0; }

start_gluster() {
  need glusterd glusterfs-server
  local dir option
  for dir in /var/lib/glusterd /var/log/glusterfs; do mount -t tmpfs lab $dir; done
  glusterd
  gluster --mode=script volume create lab 198.51.100.1:$work/brick force
  # A brick gives up a silent client, and with it that client's locks, before the members do.
  for option in performance.{write-behind,stat-prefetch,quick-read,open-behind}=off \
    server.{keepalive-time,keepalive-interval}=1 server.keepalive-count=2 {server,client}.tcp-user-timeout=3; do
    gluster --mode=script volume set lab "${option%=*}" "${option#*=}"
  done
  gluster --mode=script volume start lab
}

mount_gluster() {
  mount_fuse "$1" "${2:-$work/export}" glusterfs -N -s 198.51.100.1 --volfile-id=lab --aux-gfid-mount \
    --attribute-timeout=0 --entry-timeout=0 --direct-io-mode=enable
}

mount_fuse() { # N DIR COMMAND...
  background "mount$1" nsenter -t "${hosts[$1]}" --net --mount "${@:3}" "$2"
  mounts[$1]=$!
  await "the mount of member $1" on "$1" mountpoint -q "$2"
}

make_network() {
  local name
  ip link set lo up
  for name in front back; do
    ip link add $name address 02:00:00:00:00:01 type bridge
    ip link set $name mtu 9000 up
  done
  if ip link show tap0 >/dev/null 2>&1; then
    ip address flush dev tap0
    ip link set tap0 master front
  fi
  ip address add 192.0.2.1/24 dev front
  ip address add 2001:db8::1/64 dev front nodad
  ip address add 198.51.100.1/24 dev back
  ip address add 198.51.100.2/24 dev back
}

make_host() { # N
  local name
  background hosts unshare --net --mount sleep infinity
  hosts[$1]=$!
  await "host $1" grep -qx sleep "/proc/${hosts[$1]}/comm"
  for name in front back; do
    ip link add "$name$1" mtu 9000 type veth peer name $name mtu 9000 netns "${hosts[$1]}"
    ip link set "$name$1" master $name up
  done
  printf '%s\n' 'link set lo up' 'link set front up' 'link set back up' "address add 192.0.2.1$1/24 dev front" \
    "address add 2001:db8::1$1/64 dev front nodad" "address add 198.51.100.1$1/24 dev back" | on "$1" ip -batch -
}

on() { nsenter -t "${hosts[$1]}" --net --mount "${@:2}"; }

nfsrdmad() { "$program" "$@"; }

# start_member N [OPTION...] uses the options in place of the service addresses.
start_member() {
  local options=("${@:2}") more
  ((${#options[@]})) || options=(--service-address=192.0.2.10{1,2,3}/24%front)
  read -ra more <<<"${LAB_ARGS:-}"
  background "member$1" nsenter -t "${hosts[$1]}" --net --mount "$program" serve --cluster http://198.51.100.2:2379/lab --node "member$1" \
    --state-dir "$work/state$1" --allow 192.0.2.0/24 --allow 2001:db8::/64 -o no_root_squash,pnfs --metrics "198.51.100.1$1:9049" \
    "${options[@]}" "${more[@]}" $work/export
  servers[$1]=$!
}

# A process that has been killed counts as ended even while one of its threads still waits for a mount.
has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }
is_running() { ! has_ended "${servers[$1]:-none}"; }
is_gone() { [[ ! -e /proc/$1 ]]; }
signal_member() { kill "-$2" "${servers[$1]}"; }
stop_member() { signal_member "$1" TERM && await "the end of member $1" is_gone "${servers[$1]}"; }
kill_member() { signal_member "$1" KILL; }
pause_member() { signal_member "$1" STOP; }
cut_etcd() { on "$1" ip route add blackhole 198.51.100.2; }
cut_storage() { on "$1" ip route add blackhole 198.51.100.1; }
cut_host() { ip link set "front$1" nomaster && ip link set "back$1" nomaster; }

# crash_host N is a loss of power: nothing that ends there is heard of.
crash_host() {
  cut_host "$1"
  kill -KILL "${servers[$1]}" ${mounts[$1]:+"${mounts[$1]}"}
}

# crash_in_call N crashes a host that has received a call, and has yet to answer it. The client then has nothing to send again.
crash_in_call() {
  kill -STOP "${mounts[$1]}"
  sleep 0.5
  crash_host "$1"
}

# heal N undoes any of the faults. If the member has ended or its mount is broken, it mounts and starts it again.
heal() {
  ip link set "front$1" master front
  ip link set "back$1" master back
  on "$1" ip route flush type blackhole
  ! is_running "$1" || signal_member "$1" CONT
  if is_running "$1" && mount_works "$1"; then return; fi
  kill_member "$1" 2>/dev/null
  sleep 0.2
  if [[ $engine != local ]] && ! { is_gone "${servers[$1]:-none}" && mount_works "$1"; }; then
    kill -KILL "${mounts[$1]}" 2>/dev/null
    on "$1" umount --lazy $work/export
    "mount_$engine" "$1"
  fi
  await "the end of member $1" is_gone "${servers[$1]:-none}"
  start_member "$1"
}

# mount_works N does not wait for a mount that hangs, which no signal could interrupt.
mount_works() {
  local answer
  ! is_evicted "$1" && read -rt 2 answer < <(on "$1" stat -c %i $work/export 2>/dev/null) && [[ $answer ]]
}

is_evicted() { [[ $engine == ceph ]] && ceph osd blocklist ls 2>/dev/null | grep -qF "$(ceph_address "$1")"; }

ceph_address() {
  ceph --admin-daemon "$work"/ceph-client.admin."${mounts[$1]}".*.asok status | sed -n 's/.*"addr_str": "\(.*\)".*/\1/p' | grep . || echo none
}

# limit_links RATE gives each member's front link a rate in both directions, such as 80mbit.
limit_links() {
  local n
  for n in 1 2 3; do
    tc qdisc replace dev "front$n" root tbf rate "$1" burst 256k latency 200ms
    on $n tc qdisc replace dev front root tbf rate "$1" burst 256k latency 200ms
  done
}

is_balanced() {
  local n
  for n in 1 2 3; do
    [[ $(on $n ip -oneline address show front | grep -c ' 192.0.2.10[123]/') == 1 ]] || return 1
  done
}

heal_until_balanced() {
  local n deadline=$((SECONDS + 8))
  while ((SECONDS < deadline)); do
    ! is_balanced || return 0
    sleep 0.2
  done
  for n in 1 2 3; do heal $n; done
  return 1
}

lab_help() {
  local n
  for n in 1 2 3; do ! on $n ip address show front | grep -qF 192.0.2.101/ || break; done
  cat <<END
The members export $work/export at 192.0.2.101, .102 and .103. Their logs are $work/member1.log and so on. Try:

  on 1 $program cluster
  nfsrdmad put /etc/services 'nfs://192.0.2.101$work/export/services?vers=4.2'
  kill_member $n; sleep 12; nfsrdmad ls 'nfs://192.0.2.101$work/export?vers=4.2'; heal $n
  mount -t nfs -o vers=4.2 192.0.2.102:$work/export /mnt

The other faults are pause_member, cut_etcd, cut_storage, cut_host and crash_host. 'exit' ends it all.
END
}

need etcd etcd-server
need ip iproute2
mount -t tmpfs lab /run
mkdir -p $work/export
make_network
start_etcd
"start_$engine" >$work/engine.log 2>&1 || { cat $work/engine.log >&2 && exit 1; }
for n in 1 2 3; do
  make_host $n
  "mount_$engine" $n
done
await etcd bash -c ': </dev/tcp/198.51.100.2/2379'
for n in ${LAB_MEMBERS-1 2 3}; do start_member "$n"; done
if [[ -t 0 ]]; then
  echo "Waiting for the members to share the addresses out."
  await "the members" is_balanced
  on 1 "$program" cluster
  echo
  lab_help
  PS1='lab# '
fi
# With pipefail, a pipeline that ends in grep -q could fail because it had found a match.
set +euo pipefail
