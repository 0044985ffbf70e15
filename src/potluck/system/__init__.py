"""What differs between Linux, Windows and macOS.

`files.py` locks, flushes, renames and maps; `processes.py` starts and ends; `host.py` measures memory;
`terminal.py` prepares the console and words commands for its shell; `remedies.py` says what to install.
"""
