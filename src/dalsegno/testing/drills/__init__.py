"""The fire drill: play a recorded run again on the real engine, with one fault at a time.

recording -> stand_ins -> trials -> report, advice
"""
