"""The fire drill: replay a recorded run on the real engine, with one fault at a time.

`drilling` reads a `recording`, and `fake_pipelines` puts `fakes` in place of the models and tools. The
`trial_runner` runs each trial, whose fault comes from `injection`. `advice` and `report` give the findings.
"""
