#!/bin/bash
# unpack.sh FOLDER PACKAGE... makes FOLDER, with Debian packages and all that they need
# but the C library. They are unpacked, never installed: the host's package state is
# left alone and no maintainer script runs, so no service is started or enabled.
set -euo pipefail
umask 022
export LC_ALL=C

folder=$1
mkdir -p "$(dirname "$folder")"
work=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists,archives}/partial "$work/root"
touch "$work/status"
echo '#clear APT::Update; #clear DPkg;' >"$work/no-hooks"

private_apt() {
  apt-get -qq -c "$work/no-hooks" -o Dir::State="$work" -o Dir::State::status="$work/status" -o Dir::Cache="$work" \
    -o APT::Sandbox::User=root -o Acquire::Retries=3 -o Acquire::Languages=none -o Debug::NoLocking=true "$@"
}

private_apt update
private_apt install --download-only --no-install-recommends "${@:2}"
rm "$work"/archives/libc6_*.deb # It must match the host's loader.
for name in bin sbin lib; do
  mkdir -p "$work/root/usr/$name"
  ln -s "usr/$name" "$work/root/$name"
done
for deb in "$work"/archives/*.deb; do
  dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$work/root" --keep-directory-symlink --exclude=./usr/share
done
mv -T "$work/root" "$folder"
