"""Where values go: through variables, fields, containers, arguments and returns, across files.

Each function is evaluated over sets of possible values, again whenever one of its inputs grows, until nothing changes.
No code of the project runs.
"""
