#!/usr/bin/env bash
# Build deploy/Dockerfile with buildah, with no engine and no registry, and unpack the image into the folder $1.
# Debian with its own Python stands in for the base image.
set -euo pipefail
image=$(realpath --canonicalize-missing "$1")
work=$(dirname "$image")
cd "$(dirname "$0")/../.."

if ! which buildah bwrap curl debootstrap ip socat > /dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends bubblewrap buildah curl debootstrap iproute2 socat > /dev/null
fi

buildah() { command buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs "$@"; }

base=docker.io/library/python:3.11-slim
if ! buildah inspect --type image $base &> /dev/null; then
    rm -rf "$work/base"
    debootstrap --variant=minbase --include=ca-certificates,python-is-python3,python3-venv bookworm "$work/base" > /dev/null
    rm -rf "$work"/base/var/cache/apt/archives/*.deb "$work"/base/dev/*
    cp /etc/ssl/certs/ca-certificates.crt "$work/base/etc/ssl/certs/"  # a mirror may have an authority of its own
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$work/base" /
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    for name in PIP_CERT SSL_CERT_FILE; do
        buildah config --env $name=/etc/ssl/certs/ca-certificates.crt "$container"
    done
    buildah commit --quiet --rm "$container" $base
    rm -rf "$work/base"
fi

buildah bud --isolation chroot --pull-never --file deploy/Dockerfile --tag tokenmill .

rm -rf "$image" "$image.partial"
mkdir "$image.partial"
container=$(buildah from --pull-never tokenmill)
mv "$(buildah mount "$container")" "$image.partial/root"
buildah inspect --type image tokenmill > "$image.partial/config.json"
buildah rm "$container" > /dev/null
buildah rmi tokenmill > /dev/null
mv "$image.partial" "$image"
