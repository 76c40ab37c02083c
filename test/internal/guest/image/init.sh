#!/bin/bash
# Process 1 of the guest. It stays, to reap orphans, while the agent serves the test.
# The kernel passes guest_mtu from its command line.
set -eu
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LC_ALL=C

mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t tmpfs -o mode=755 run /run
mkdir /dev/shm /run/rpcbind
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
echo guest >/proc/sys/kernel/hostname
echo 7 >/proc/sys/kernel/printk
echo 4 >/proc/sys/vm/drop_caches # Keeps later drops out of the kernel log.

# Only what udev would load: the rest loads on demand, as on a user's machine.
modprobe -a virtio_net virtio_console 9pnet_virtio 9p rdma_ucm
ip link set lo up
ip link set eth0 mtu "${guest_mtu:?}" up
ip address add 192.0.2.2/24 dev eth0
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 share /share

cp /share/agent /usr/sbin/guest-agent
until port=$(compgen -G '/dev/vport*'); do sleep 0.1; done
guest-agent "$port"
