"""Schedules. A `Timeline` is a pure function of the update count, which a `GroupWriter` writes into the groups.

`Scheduler` is torch's interface to them. `Pace` checks that the loop keeps it in step with the optimizer, and a
`StageSwitch` starts and stops parameter groups as it moves.
"""
