# shellcheck shell=bash
# Source this from the repository's root, after .ci/fleet.sh, to test the oldest releases that we allow.

# Installs one set of constraints-lowest.txt, with the other arguments as requirements.
lowest_install() {
    local home=$PWD/.cache/lowest-$1
    python3 -m venv "$home" &&
        python3 .ci/lowest_pins.py "$1" >"$home/constraints.txt" &&
        "$home/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
            --constraint "$home/constraints.txt" hypothesis pytest pytest-timeout \
            langchain-anthropic langchain-openai "${@:2}"
}

lowest_test() {
    PATH=$PWD/.cache/lowest-$1/bin:$PATH env -u PYTHONDONTWRITEBYTECODE \
        pytest --quiet -p no:cacheprovider -m 'not thorough' "${@:2}"
}

lowest_core() {
    lowest_install core --editable '.[anthropic,otel,temporal,ui]' cryptography jsonschema opentelemetry-sdk &&
        # The tests that are left out call helpers of the SDKs in ways that these releases lack.
        lowest_test core -k 'not (streamed-async and (chat or responses)) and not through_its_thread' \
            tests/integrations/test_{clients,observability}.py \
            tests/pipelines/test_{answers,docstrings,outputs}.py tests/models/test_{pricing,providers,senders,transport}.py \
            tests/cli/test_commands.py tests/dashboard/test_{auth,command,deciding,metrics}.py \
            tests/stores/test_contract.py \
            tests/live/test_postgres.py::test_a_server_that_falls_silent_is_not_waited_for \
            tests/live/test_temporal.py::test_{a_terminated_worker_hands_its_run_on,an_api_key_turns_tls_on_and_is_not_printed}
}

lowest_frameworks() {
    lowest_install frameworks --editable '.[langchain,locate,mcp,openai-agents,pydantic-ai,ui]' \
        langgraph-checkpoint-sqlite 'pydantic-ai-slim[anthropic,mcp,openai]' &&
        lowest_test frameworks tests/integrations/test_{all_frameworks,mcp,pydantic_ai}.py \
            tests/integrations/test_langchain_{checkpoints,files,streams}.py \
            tests/locate/test_{nominatim_replies,parser}.py
}

lowest_core &
lowest_job=$!
pids+=("$lowest_job")
lowest_frameworks
wait "$lowest_job"
