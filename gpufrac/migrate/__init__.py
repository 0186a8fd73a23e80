"""`gpufrac migrate check`: what would become of each GPU workload, quota and configuration after the move.

`folders` or `cluster` reads a `survey.Survey`. `configs` and `verdicts` judge it, and `view` draws that.
"""
