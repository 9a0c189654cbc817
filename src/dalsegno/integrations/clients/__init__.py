"""Make the requests of an OpenAI or Anthropic client steps of a workflow, in a loop of one's own.

`wrapping` gives the client's copy a `gateway`, which makes an `exchange` of each model request: a `history`
in an `envelope`. The `shortcut` makes a loop's next ones without the SDK. An exchange is a step, whose
`sender` posts by a route in `upstream`. `relay` writes a stream, and `streams` hands it to the SDK. `chat`,
`responses` and `messages` each implement `api`. `offers` checks the tools.
"""

from dalsegno.integrations.clients.wrapping import wrap

__all__ = ["wrap"]
