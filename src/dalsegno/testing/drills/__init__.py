"""The fire drill: play a recorded run again on the real engine, with one fault at a time.

`trials` leads: it takes a `recording`, has `stand_ins` play it on the `stage`, and writes the `report`.
"""
