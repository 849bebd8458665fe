#!/usr/bin/env bash
# Unpack QEMU, and an AArch64 Python with Recurra's dependencies, into a folder.
# It uses the package sources of a Debian system, but needs no root and installs nothing.
# Usage: fetch.sh PYTHON FOLDER
set -euo pipefail
python=$1
folder=$(realpath --canonicalize-missing "$2")
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

# With lists and a status file of its own, apt resolves as if for an empty system.
apt_for() {
    local state=$work/$1
    mkdir -p "$state"/{lists,archives}/partial
    touch "$state/status"
    apt-get -qq -o APT::Architecture="$1" -o APT::Architectures="$1" \
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" \
        -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=true "${@:2}"
}

unpack() {
    # A source that lacks this architecture does not matter. One that we need fails below.
    apt_for "$1" update || true
    apt_for "$1" install --download-only --no-install-recommends "${@:2}"
    for package in "$work/$1"/archives/*.deb; do
        dpkg-deb --extract "$package" "$work/$1/root"
    done
}

unpack "$(dpkg --print-architecture)" qemu-user-static
mkdir "$work/result"
# Later releases of Debian make the first name a link to the second.
find "$work"/*/root/usr/bin -type f \( -name qemu-aarch64-static -o -name qemu-aarch64 \) \
    -exec cp {} "$work/result/qemu" \;
unpack arm64 python3 libstdc++6
mv "$work/arm64/root" "$work/result/root"
# Later releases also leave this link to a package that Python does not depend on.
[ -e "$work/result/root/lib" ] || ln -s usr/lib "$work/result/root/lib"

# The same releases as on the host, so that both have the same LLVM.
"$python" - > "$work/requirements.txt" <<'END'
import importlib.metadata, re, tomllib

with open("pyproject.toml", "rb") as file:
    for requirement in [*tomllib.load(file)["project"]["dependencies"], "pytest"]:
        name = re.match(r"[\w-]+", requirement)[0]
        print(f"{name}=={importlib.metadata.version(name)}")
END
version=$(readlink "$work/result/root/usr/bin/python3")
"$python" -m pip install --quiet --no-warn-conflicts --target "$work/result/packages" \
    --only-binary :all: --python-version "${version#python}" --platform manylinux2014_aarch64 \
    --platform=manylinux_2_{17..36}_aarch64 --requirement "$work/requirements.txt"

rm -rf "$folder"
mkdir -p "$(dirname "$folder")"
mv "$work/result" "$folder"
