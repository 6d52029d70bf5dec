"""Each command's settings, declared once for the command line, TOML and Python.

They stand apart from the stages so that help and checking need not wait for torch to load.
"""
