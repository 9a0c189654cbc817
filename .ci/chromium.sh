# shellcheck shell=bash
# Source this to have Debian's Chromium on PATH, for the browser tests.

chromium_install() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --yes --no-install-recommends chromium fonts-liberation >/dev/null
}

command -v chromium >/dev/null || chromium_install
