"""Detection of stalls and stragglers from activity summaries. docs/reference/diagnosis.md gives the rules.

`detector.AnomalyDetector` is the entry point. The caller supplies the clock, so the same code diagnoses a
live run, a capture and a fleet.
"""
