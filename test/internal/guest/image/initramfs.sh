#!/bin/busybox sh
# shellcheck shell=dash
# The initramfs's only job is to reach the root disk.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /disk
mount -t devtmpfs dev /dev
while read -r module; do insmod "$module"; done </modules
until [ -b /dev/vda ]; do sleep 0.1; done
mount -t ext4 -o noinit_itable /dev/vda /disk
mount --move /dev /disk/dev
exec switch_root /disk /usr/sbin/guest-init
