"""`gpufrac nodecheck`: all that one machine can show about gpufrac and about the simulator, in one report.

`startup` and `observing` look, `guesses` and `judging` decide, and `report` writes it down.
"""
