"""Play an exported run on the pipeline as it is now.

`reading` loads the drill's `Recording` from a file, and `script` lists what it has for the pipeline to ask.
`fakes` take the place of models and functions, and ask the `player`, which compares and answers.
"""
