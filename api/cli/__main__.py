import sys

from coopkit.cli import main

sys.exit(main())
