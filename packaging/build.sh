#!/bin/bash
# build.sh FOLDER makes the .deb and the static tarball there, for this machine's
# architecture. VERSION replaces the version that Go takes from Git, and BUILDFLAGS
# replaces the flags of go build.
set -euo pipefail
umask 022

command -v dpkg-deb >/dev/null || { echo "the .deb needs dpkg-deb; install dpkg" >&2 && exit 1; }
mkdir -p "${1:?name the folder for the packages}"
out=$(realpath "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
read -ra build_flags <<<"${BUILDFLAGS--trimpath -buildvcs=auto}"
arch=$(go env GOARCH)
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

# fill_prefix PREFIX CGO builds the program, and installs it with all that belongs under /usr.
fill_prefix() {
  local program=$1/bin/nfsrdmad share=$1/share
  CGO_ENABLED=$2 go build "${build_flags[@]}" -ldflags "-s -X main.version=${VERSION:-}" -o "$program" ./cmd/nfsrdmad
  mkdir -p "$share"/{man/man8,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d,doc/nfsrdmad}
  "$program" manual | gzip -9n >"$share/man/man8/nfsrdmad.8.gz"
  "$program" completion bash >"$share/bash-completion/completions/nfsrdmad"
  "$program" completion zsh >"$share/zsh/vendor-completions/_nfsrdmad"
  "$program" completion fish >"$share/fish/vendor_completions.d/nfsrdmad.fish"
  install -m 644 docs/*.md "$share/doc/nfsrdmad"
  install -m 644 LICENSE "$share/doc/nfsrdmad/copyright"
  dependency_licenses "$2" | gzip -9n >"$share/doc/nfsrdmad/third-party-licenses.gz"
}

# dependency_licenses CGO prints the notices of the modules that are linked in.
dependency_licenses() {
  local module dir file
  CGO_ENABLED=$1 go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/nfsrdmad | sort -u |
    while read -r module dir; do
      for file in "$dir"/{LICEN[CS]E,COPYING,NOTICE,UNLICENSE}*; do
        if [[ -f $file ]]; then printf '\n==== %s: %s ====\n\n' "$module" "${file##*/}" && cat "$file"; fi
      done
    done
}

make_deb() {
  local root=$1 glibc size
  install -D -m 644 packaging/nfsrdmad.service "$root/usr/lib/systemd/system/nfsrdmad.service"
  install -D -m 644 packaging/exports "$root/etc/nfsrdmad/exports"
  install -D -m 644 packaging/default "$root/etc/default/nfsrdmad"
  mkdir "$root/etc/nfsrdmad/exports.d" "$root/DEBIAN"
  glibc=$(grep -aoE 'GLIBC_[0-9]+\.[0-9]+' "$root/usr/bin/nfsrdmad" | sort -V | tail -n 1)
  size=$(du -sk --apparent-size "$root" | cut -f 1)
  sed "s/@VERSION@/$version/; s/@ARCH@/$arch/; s/@SIZE@/$size/; s/@GLIBC@/${glibc#GLIBC_}/" packaging/debian/control >"$root/DEBIAN/control"
  install -m 644 packaging/debian/conffiles "$root/DEBIAN"
  install -m 755 packaging/debian/{postinst,prerm,postrm} "$root/DEBIAN"
  (cd "$root" && find usr -type f | sort | xargs md5sum >DEBIAN/md5sums)
  dpkg-deb --root-owner-group -Zgzip --build "$root" "$out/nfsrdmad_${version}_$arch.deb" >/dev/null
  echo "$out/nfsrdmad_${version}_$arch.deb"
}

# The tarball's one folder is laid out like /usr/local.
make_tarball() {
  local name=nfsrdmad-$version-linux-$arch-static
  local prefix=$work/$name
  fill_prefix "$prefix" 0
  mv "$prefix/share/zsh/vendor-completions" "$prefix/share/zsh/site-functions"
  mkdir -p "$prefix/lib/systemd/system"
  sed 's|/usr/bin/nfsrdmad|/usr/local/bin/nfsrdmad|' packaging/nfsrdmad.service >"$prefix/lib/systemd/system/nfsrdmad.service"
  install -m 644 packaging/exports "$prefix/share/doc/nfsrdmad/exports.example"
  tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -czf "$out/$name.tar.gz" "$name"
  echo "$out/$name.tar.gz"
}

fill_prefix "$work/deb/usr" 1
# v1.2.0-rc.1 becomes 1.2.0~rc.1, which dpkg puts before 1.2.0.
version=$("$work/deb/usr/bin/nfsrdmad" version | sed -n '1{s/^nfsrdmad v\?\([^ ]*\) .*/\1/; s/-/~/; y/-/./; p}')
if [[ ! $version =~ ^[0-9][0-9A-Za-z.+~]*$ ]]; then
  echo "\"$version\" cannot be a package's version; build from a Git clone, or set VERSION=1.2.3" >&2
  exit 1
fi
make_deb "$work/deb"
make_tarball
