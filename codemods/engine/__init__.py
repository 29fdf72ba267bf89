"""Read a project without running it: its files, scopes and imports, and where its sharded models go.

`follow.py` goes through the code that leads to and from each wrap, in program order and over sets of possible values.
It records every use of an object. `roles.py` picks out those that concern a sharded model, for the rules to judge.
"""
