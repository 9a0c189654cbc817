# shellcheck shell=bash
# Source this to have Debian's prometheus and promtool on PATH. The tests start their own server.

prometheus_install() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --yes --no-install-recommends prometheus >/dev/null
}

command -v prometheus promtool >/dev/null || prometheus_install
