# shellcheck shell=bash
# Source this from the repository's root to start llama.cpp with a small real model.
#
# Exports DALSEGNO_LIVE_URL (no /v1), DALSEGNO_LIVE_MODEL and DALSEGNO_LIVE_KEY, and appends the
# server's process id to the array `pids`. The caller kills those on exit.

llama_home=$PWD/.cache/llama

llama_install() {
    [[ -e $llama_home/env/installed ]] && return 0
    rm -rf "$llama_home/env"
    micromamba create --quiet --yes --prefix "$llama_home/env" --channel conda-forge 'llama.cpp=9222=cpu*' &&
        touch "$llama_home/env/installed"
}

llama_convert() {
    [[ -e $llama_home/smol.gguf ]] && return 0
    python3 -m venv --clear "$llama_home/venv" &&
        "$llama_home/venv/bin/pip" install --quiet --disable-pip-version-check gguf huggingface_hub &&
        HF_HOME=$llama_home/hub HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 \
            "$llama_home/venv/bin/python" ../shared/tools/smollm_to_gguf.py \
            HuggingFaceTB/SmolLM2-135M-Instruct "$llama_home/partial.gguf" &&
        mv "$llama_home/partial.gguf" "$llama_home/smol.gguf" &&
        rm -rf "$llama_home/venv" "$llama_home/hub"
}

llama_start() {
    local port pid deadline=$((SECONDS + 120)) key=live-test-key
    port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    "$llama_home/env/bin/llama-server" --model "$llama_home/smol.gguf" --alias smol --jinja \
        --host 127.0.0.1 --port "$port" --ctx-size 2048 --parallel 1 --threads 1 --api-key "$key" \
        </dev/null >"$llama_home/server.log" 2>&1 &
    pid=$!
    pids+=("$pid")

    # /health is a 503 until the model has loaded.
    until curl --fail --silent --noproxy '*' --max-time 5 --output /dev/null "http://127.0.0.1:$port/health"; do
        if ! kill -0 "$pid" 2>/dev/null || ((SECONDS > deadline)); then
            echo "llama-server did not start. The end of its log:" >&2
            tail -n 20 "$llama_home/server.log" >&2
            return 1
        fi
        sleep 0.2
    done
    export DALSEGNO_LIVE_URL=http://127.0.0.1:$port DALSEGNO_LIVE_MODEL=smol DALSEGNO_LIVE_KEY=$key
}

mkdir -p "$llama_home" && llama_install && llama_convert && llama_start
