- id: fs-migrate
  name: fs-migrate
  description: Rewrite fairscale code to plain torch, or to fs_compat where that is not safe
  entry: fs-migrate
  language: python
  types_or: [python, pyi, jupyter]
  # Files that share a feature must reach the same run.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
