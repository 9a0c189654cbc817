# shellcheck shell=bash
# Source this as root, from the repository's root, to start PostgreSQL and Temporal's development server,
# and to install PgBouncer.
#
# Exports DALSEGNO_LIVE_POSTGRES, DALSEGNO_LIVE_TEMPORAL, DALSEGNO_LIVE_FLEET_BIN and
# DALSEGNO_LIVE_PGBOUNCER, and appends the servers' process ids to the array `pids`. The caller kills those on exit.

# Not in the clone, which PostgreSQL's user may be unable to read.
fleet_home=$(mktemp -d /tmp/dalsegno-fleet.XXXXXX)
fleet_bin=$fleet_home/env/bin

fleet_free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# fleet_await LOG COMMAND...: wait for the command to succeed, else show the log.
fleet_await() {
    local log=$1 deadline=$((SECONDS + 120))
    shift
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS > deadline)); then
            tail -n 20 "$log" >&2
            return 1
        fi
        sleep 0.5
    done
}

fleet_install() {
    chmod 755 "$fleet_home" &&
        micromamba create --quiet --yes --prefix "$fleet_home/env" --channel conda-forge \
            'postgresql=18' temporalio-cli &&
        export DALSEGNO_LIVE_FLEET_BIN=$fleet_bin
}

fleet_install_pgbouncer() {
    if [[ ! -x /usr/sbin/pgbouncer ]]; then
        apt-get update -qq &&
            DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
                pgbouncer >/dev/null || return
    fi
    export DALSEGNO_LIVE_PGBOUNCER=/usr/sbin/pgbouncer
}

fleet_start_postgres() {
    local port work=$fleet_home/postgres password=live-test-password
    local as_nobody=(env -C "$work" setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
    port=$(fleet_free_port)
    install -d -o nobody "$work" && echo "$password" >"$work/password" && chown nobody "$work/password" &&
        "${as_nobody[@]}" "$fleet_bin/initdb" -A scram-sha-256 -U test --pwfile password -E UTF8 --locale C \
            --no-sync data >/dev/null || return
    "${as_nobody[@]}" "$fleet_bin/postgres" -D data -h 127.0.0.1 -p "$port" -k "$work" \
        </dev/null >"$work.log" 2>&1 &
    pids+=($!)
    fleet_await "$work.log" "$fleet_bin/pg_isready" -h 127.0.0.1 -p "$port" &&
        export DALSEGNO_LIVE_POSTGRES=postgresql://test:$password@127.0.0.1:$port/postgres
}

fleet_start_temporal() {
    local port log=$fleet_home/temporal.log
    port=$(fleet_free_port)
    "$fleet_bin/temporal" server start-dev --headless --ip 127.0.0.1 --port "$port" </dev/null >"$log" 2>&1 &
    pids+=($!)
    fleet_await "$log" "$fleet_bin/temporal" operator namespace describe --namespace default \
        --address "127.0.0.1:$port" && export DALSEGNO_LIVE_TEMPORAL=127.0.0.1:$port
}

fleet_install && fleet_install_pgbouncer && fleet_start_postgres && fleet_start_temporal
