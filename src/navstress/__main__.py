"""Entry point of `python -m navstress`."""

from navstress.cli.main import main

raise SystemExit(main())
