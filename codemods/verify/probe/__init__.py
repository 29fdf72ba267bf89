"""What runs in the training environment: the CPU stand-ins, the recorder and the arithmetic of the comparison.

It patches torch, so it runs only in child processes. That environment may lack this project, so the folder is lent to
it under another name: import by relative name, and nothing but torch and the standard library. It may also be as old
as Python 3.8 and torch 1.12.
"""
