"""`python -m potluck` is the `potluck` command."""

from potluck.cli.app import main

main()
