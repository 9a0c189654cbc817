"""Answer the waiting refunds. This needs the store, and none of the pipeline's code."""

from dalsegno import Decision, Runs

LIMIT = 1000

runs = Runs()
for request in runs.pending():
    if request.tool_name == "refund":
        is_allowed = request.arguments["amount"] <= LIMIT
        decision = Decision.approve() if is_allowed else Decision.reject(f"It is over {LIMIT}.")
        runs.decide(request.id, decision, by="manager")
        print(f"{request.prompt} {decision.action}")
