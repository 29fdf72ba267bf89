"""The code that a rewrite puts into a project, where torch has no single call with fairscale's meaning.

The rewrite reads these modules as text, and takes only the definitions that a project needs. What they import from
fs_compat is copied along, and so are the runtime's model-parallel layers. All of that code therefore:

- runs on Python 3.8, and but for `sharding.py` on torch 1.12;
- is laid out so that a formatter leaves it alone at any width from 79 columns up;
- gives each top-level name one meaning, across all modules.

tests/rewrite/test_helper_sources.py checks these.
"""
