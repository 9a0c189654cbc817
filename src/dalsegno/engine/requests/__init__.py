"""What each model was sent.

Most of a request follows from a run's events. The rest is in the `sent` field of the event that ends an
attempt: `notes` writes it for the engine's agents and `external` for other frameworks'. `rebuild` reads it.

A part is JSON data that is stored once in a run and named by its hash. These are the keys of `sent`:

- `parts`: the parts that are new in this run, by name.
- `agent`: the part that names the agent's persona, tools, delegates, output schema and settings. It holds
  for the rest of the conversation, until a resume.
- `context`: the tasks whose outputs were given, if they are not the task's `after`.
- `unguarded`: the task's text is held for a review, and no guardrail checks it.
- `turns`: which earlier turns of a chat could be sent.
- `correction`, `clipped_to`, `dropped_turns`: what was added to this attempt, and how a failed one
  was shrunk.
- `external`, `last`: for another framework's agent, the part with its system prompt and tools, and its last
  message. Each message is a part that names the one before it, and refers to any long input, reply or result
  that the run already holds.
"""
